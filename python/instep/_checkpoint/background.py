"""Writes that go on while training does."""

import atexit
import concurrent.futures.thread  # noqa: F401
import sys
import threading
from collections.abc import Callable

from instep._base.native import core
from instep._checkpoint import claims

# Those whose outcome nobody has been told.
_unreported: list["Writing"] = []


class Writing:
    """A save in progress."""

    def __init__(
        self,
        path: str,
        write: Callable[[threading.Event], None],
        conclude: Callable[[Callable[[], None]], object] | None = None,
    ) -> None:
        """`write` is told when somebody waits.

        `conclude` is the step that all replicas then take. It gets a function that raises this
        replica's error.
        """
        self.path = path
        self.owner = threading.current_thread()
        self.is_collective = conclude is not None
        self._write: Callable[[threading.Event], None] | None = write
        self._conclude = conclude
        self._is_awaited = threading.Event()
        self.error: Exception | None = None
        # Not a daemon, so that the process does not end before it.
        self.thread = threading.Thread(target=self._run, name="instep.save", daemon=False)
        self.thread.start()
        _unreported.append(self)

    def wait(self) -> None:
        """Returns once it is complete, or raises why not. All that saved must call it."""
        if self in _unreported:
            self._is_awaited.set()
            self.thread.join()
            _unreported.remove(self)
            try:
                if self._conclude:
                    self._conclude(self._raise_error)
            except Exception as error:
                self.error = error
        self._raise_error()

    def _run(self) -> None:
        write, self._write = self._write, None  # The copies go as soon as they are written.
        assert write is not None
        try:
            write(self._is_awaited)
        except Exception as error:
            self.error = error

    def _raise_error(self) -> None:
        if self.error is not None:
            raise self.error


def finish(collective: bool, path: str) -> None:
    """Ends the saves that a call on `path` must follow.

    A call that a replica makes alone leaves those that only all can end, unless they write `path`.
    """
    for writing in _unreported.copy():
        if writing.owner is threading.current_thread():
            if collective or not writing.is_collective or writing.path == path:
                writing.wait()
        elif writing.path == path:
            writing.thread.join()  # Replicas that were threads may have left it running.


def _finish_at_exit() -> None:
    for writing in _unreported.copy():
        writing.thread.join()
    claims.release_all()


# Python shuts its executors down before it joins threads or runs atexit, and a store's client needs
# them. Only this hook comes earlier, if it is registered after theirs, which the import sees to.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]


@atexit.register
def _report_at_exit() -> None:
    for writing in _unreported:
        if writing.error is not None:
            print(f"instep: a save with wait=False failed: {writing.error}", file=sys.stderr)
            core.fail_at_exit()

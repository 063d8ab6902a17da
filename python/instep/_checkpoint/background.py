"""Writes that go on while training does."""

import atexit
import sys
import threading
from collections.abc import Callable

from instep._native import core

_replica = threading.local()
# Those whose outcome nobody has been told.
_unreported: set["Writing"] = set()


class Writing:
    """A save in progress."""

    def __init__(
        self,
        write: Callable[[threading.Event], None],
        conclude: Callable[[Callable[[], None]], object],
    ) -> None:
        """`write` is told when somebody waits. `conclude` gets a function that raises its error."""
        self._write: Callable[[threading.Event], None] | None = write
        self._conclude = conclude
        self._is_awaited = threading.Event()
        self.error: Exception | None = None
        # Not a daemon, so that the process does not end before it.
        self.thread = threading.Thread(target=self._run, name="instep.save", daemon=False)
        self.thread.start()
        _unreported.add(self)
        _replica.writing = self

    def wait(self) -> None:
        """Returns once it is complete, or raises why not. All that saved must call it."""
        if self in _unreported:
            self._is_awaited.set()
            self.thread.join()
            _unreported.discard(self)
            try:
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


def finish_own() -> None:
    """Ends this replica's last save."""
    if (writing := getattr(_replica, "writing", None)) in _unreported:
        writing.wait()  # type: ignore[union-attr]


def finish_all() -> None:
    """Waits also for what was left running by replicas that were threads."""
    finish_own()
    for writing in _unreported.copy():
        writing.thread.join()


@atexit.register
def _report_at_exit() -> None:
    for writing in _unreported:
        if writing.error is not None:
            print(f"instep: a save with wait=False failed: {writing.error}", file=sys.stderr)
            core.fail_at_exit()

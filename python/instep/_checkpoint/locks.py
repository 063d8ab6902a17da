"""Two kinds of lock between jobs. A killed job leaves neither stuck."""

import contextlib
import errno
import fcntl
import os
import socket
import threading
import time

from instep._checkpoint.tensor_file import Location

_BEAT_SECONDS = 3.0
_LEASE_SECONDS = 30.0


def name_of(pid: int) -> str:
    return f"process {pid} on {socket.gethostname()}"


class FileLock:
    """The kernel's lock. It is of the kind that a loader's forked workers do not inherit."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None

    def take(self) -> str | None:
        """Returns who holds it, if another does. Its own holder may take it again."""
        while True:
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                holder = os.pread(self._descriptor, 300, 0).decode(errors="replace")
                self._close()
                return holder or "a process that has just begun"
            if self._is_in_place():
                with contextlib.suppress(OSError):  # The name only serves messages.
                    size = os.pwrite(self._descriptor, name_of(os.getpid()).encode(), 0)
                    os.ftruncate(self._descriptor, size)
                return None
            self._close()  # Its last holder, or the user, has removed the file.

    def release(self) -> None:
        if self._is_in_place():
            os.remove(self._path)
        self._close()

    def _is_in_place(self) -> bool:
        try:
            own = self._descriptor
            return own is not None and os.path.samestat(os.fstat(own), os.stat(self._path))
        except FileNotFoundError:
            return False

    def _close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None


class Lease:
    """A folder of numbered files. The highest holds it, for as long as it is written anew.

    A lapsed one is passed by creating the next number, since that is all that stores do atomically.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._number: int | None = None
        self._is_released = threading.Event()
        self._beating: threading.Thread | None = None

    def take(self) -> str | None:
        """As a FileLock's, but it may take a lease's length to learn that its holder is dead."""
        while True:
            numbers = [int(name) for name in self._folder.names() if name.isdecimal()]
            last = max(numbers, default=0)
            if last == self._number:
                return None
            self.release()
            if numbers and (holder := self._live_holder(last)):
                return holder
            if self._create(last + 1):
                break
        self._number, self._is_released = last + 1, threading.Event()
        self._beating = threading.Thread(target=self._beat, name="instep.lease", daemon=True)
        self._beating.start()
        for number in numbers:
            self._remove(number)
        return None

    def release(self) -> None:
        if self._beating and self._number:
            self._is_released.set()
            self._beating.join()
            self._remove(self._number)
            with contextlib.suppress(OSError):
                self._folder.fs.rmdir(self._folder.path)
        self._beating = self._number = None

    def _live_holder(self, number: int) -> str | None:
        first = text = self._read(number)
        stamp = first.partition(" ")[0]
        age = max(0.0, time.time() - int(stamp)) if stamp.isdecimal() else 0.0
        deadline = time.monotonic() + _LEASE_SECONDS - age
        while text and text == first and time.monotonic() < deadline:
            time.sleep(0.5)
            text = self._read(number)
        return text.partition(" ")[2] if text != first else None

    def _read(self, number: int) -> str:
        try:
            return (self._folder / str(number)).read(0, 300).decode(errors="replace")
        except FileNotFoundError:
            return ""

    def _create(self, number: int) -> bool:
        self._folder.make_folder()
        try:
            self._write(number, mode="create")
        except FileExistsError:
            return False
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
            self._write(number)  # An imitation of S3 that has no conditional writes.
        return True

    def _write(self, number: int, **options: str) -> None:
        text = f"{int(time.time())} {name_of(os.getpid())}"
        self._folder.fs.pipe_file((self._folder / str(number)).path, text.encode(), **options)

    def _beat(self) -> None:
        while not self._is_released.wait(_BEAT_SECONDS) and self._number:
            with contextlib.suppress(Exception):  # The next save learns if the lease was lost.
                self._write(self._number)

    def _remove(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self._folder.fs.rm_file((self._folder / str(number)).path)

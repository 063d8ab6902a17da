"""Keeps other jobs from the paths that this one saves to.

A claim outlasts its save: two jobs that took turns at one path would resume from each other's.
"""

import contextlib
import errno
import os
import re
import threading
from collections.abc import Hashable

from instep._checkpoint.locks import FileLock, Lease, name_of
from instep._checkpoint.tensor_file import Location
from instep._launch.processes import ROLE

_NO_LOCKS_HERE = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_MOST_HELD = 32  # Each takes a descriptor or a thread.

_mutex = threading.Lock()
_locks: dict[str, FileLock | Lease] = {}
# The latest of each series of paths that differ only in their numbers, such as one for each step.
# Its script may remove the earlier ones, which NFS refuses while a file in them is open.
_latest: dict[tuple[Hashable, str], str] = {}


def claim(target: Location, is_folder: bool, writer: Hashable) -> None:
    """Raises if another job has `target`. It stays this process's until that ends."""
    folder, stem = (target, "") if is_folder else (target.parent, f".{target.name}")
    key = target.canonical
    with _mutex:
        series = writer, re.sub(r"\d+", "", key)
        earlier = {_latest.pop(series, key)}
        _latest[series] = key
        if len(_latest) > _MOST_HELD:
            earlier.add(_latest.pop(next(iter(_latest))))
        for each in earlier - set(_latest.values()):
            _release(each)
        folder.make_folder()
        lease = Lease(folder / f"{stem}.lease")
        own = FileLock((folder / f"{stem}.lock").path) if target.is_local else lease
        try:
            holder = _locks.setdefault(key, own).take()
        except OSError as error:
            if not target.is_local or error.errno not in _NO_LOCKS_HERE:
                raise
            _release(key)
            holder = _locks.setdefault(key, lease).take()
    # A script that is inside instep.launch lends its paths to its replicas.
    if holder and (os.environ.get(ROLE), holder) != ("function", name_of(os.getppid())):
        raise OSError(
            f"save: {target} is in use by {holder}, which saves there too. Give each job, and "
            'each replica that passes writers="each", a path of its own, or stop the other.'
        )


def release_all() -> None:
    with _mutex:
        for key in list(_locks):
            _release(key)


def _release(key: str) -> None:
    if lock := _locks.pop(key, None):
        with contextlib.suppress(Exception):  # It lapses on its own.
            lock.release()


def _forget() -> None:
    global _mutex
    _mutex = threading.Lock()
    _locks.clear()


os.register_at_fork(after_in_child=_forget)

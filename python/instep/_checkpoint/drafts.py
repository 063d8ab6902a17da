"""Scratch folders in which files are written, and which do not outlive a killed writer for long."""

import contextlib
import fcntl
import glob
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator

_BESIDE = ".writing-"
_TEMPORARY = "instep-upload-"
_DRAFT = "draft"


@contextlib.contextmanager
def draft_beside(path: str) -> Iterator[str]:
    """For a local file, which one rename then replaces."""
    folder, name = os.path.split(path)
    # Named after the file, so that its next writer finds what a kill left.
    mark = hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    remove_drafts(folder, mark)
    with tempfile.TemporaryDirectory(prefix=f"{_BESIDE}{mark}-", dir=folder) as scratch:
        yield os.path.join(scratch, _DRAFT)


def remove_drafts(folder: str, mark: str = "") -> None:
    """Removes what killed writers left: all of it, or that of the file with `mark`."""
    for name in glob.glob(f"{_BESIDE}{mark}*", root_dir=folder):
        shutil.rmtree(os.path.join(folder, name), ignore_errors=True)


@contextlib.contextmanager
def draft_to_upload() -> Iterator[str]:
    """All jobs share the temporary folder, so a lock tells a live draft from a dead one."""
    shared = tempfile.gettempdir()
    for draft in glob.glob(f"{_TEMPORARY}*/{_DRAFT}", root_dir=shared):
        scratch = os.path.join(shared, os.path.dirname(draft))
        with contextlib.suppress(OSError), _locked(scratch, fcntl.LOCK_NB):
            shutil.rmtree(scratch)
    with tempfile.TemporaryDirectory(prefix=_TEMPORARY) as scratch, contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # Where there are no locks, nothing is swept either.
            held.enter_context(_locked(scratch, 0))
        yield os.path.join(scratch, _DRAFT)


@contextlib.contextmanager
def _locked(folder: str, flags: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)

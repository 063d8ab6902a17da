"""A checkpoint that is one file."""

import itertools
import os
import shutil
from collections.abc import Iterable
from typing import Any

from instep._checkpoint.part import Chunk, Part, write_part
from instep._checkpoint.runs import Run
from instep._checkpoint.tensor_file import Location


def check_is_no_folder(file: Location) -> None:
    if file.is_folder():
        raise IsADirectoryError(f"save: {file} is a folder. Name the file to write.")


def write(file: Location, chunks: Iterable[Chunk], record: dict[str, Any], run: Run) -> None:
    """What another run left at `file` stays, as a numbered backup."""
    if file.is_file() and file.fs.size(file.path) and not _is_own(file, run):
        backups = (Location(file.fs, f"{file.path}.~{number}~") for number in itertools.count(1))
        _copy(file, next(backup for backup in backups if not backup.is_file()))
    write_part(file, chunks, record | {"run": run.id})


def _is_own(file: Location, run: Run) -> bool:
    try:
        return run.owns(Run.of(Part(file).record))
    except ValueError:
        return False


def _copy(file: Location, backup: Location) -> None:
    """Not a rename, after which a kill would leave nothing to load."""
    if not file.is_local:
        file.fs.cp_file(file.path, backup.path)
        return
    try:
        os.link(file.path, backup.path, follow_symlinks=False)
    except OSError:
        shutil.copy2(file.path, backup.path)
        backup.flush()

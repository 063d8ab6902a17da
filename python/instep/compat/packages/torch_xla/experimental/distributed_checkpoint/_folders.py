"""A manager's folder, with one for each step. A step counts once it has its seal, which goes last.

A step that is saved again is written beside the old one first, so one of the two is always whole.
"""

import contextlib
import os
import re
from dataclasses import dataclass

from instep._checkpoint.tensor_file import Location

# It holds the save's number among those of the folder.
_SEAL = ".sealed"
_TORCH_XLAS_SEAL = ".manager_metadata"
_STEP = re.compile(r"(0|-?[1-9]\d*)(\.again)?")
_DATA = re.compile(r"__\d+_\d+\.distcp|\.(metadata|sealed\.new)(\.tmp)?")


@dataclass(frozen=True)
class Folders:
    root: Location

    def complete(self) -> dict[int, Location]:
        """By step, from the oldest save to the newest."""
        self.root.fs.invalidate_cache()
        found = []
        for match in filter(None, map(_STEP.fullmatch, self.root.names())):
            if (number := _number_of(self.root / match[0])) is not None:
                found.append((number, int(match[1]), match[0]))
        newest = {step: name for _, step, name in sorted(found)}
        return {step: self.root / name for _, step, name in sorted(found) if newest[step] == name}

    def begin(self, step: int) -> str:
        """Returns the name of the folder to write."""
        self.root.make_folder()
        plain, again = self._folders_of(step)
        self._move_into_place(step)
        _remove(folder := plain if _number_of(plain) is None else again)
        return folder.name

    def give_up(self, name: str) -> None:
        with contextlib.suppress(OSError):
            _remove(self.root / name)

    def commit(self, step: int, name: str, keep: int) -> None:
        folder = self.root / name
        last = max((_number_of(each) or 0 for each in self.complete().values()), default=0)
        _seal(folder, last + 1)
        with contextlib.suppress(OSError):  # The save is good, and a later one tries again.
            self._move_into_place(step)
            for old in list(self.complete())[:-keep] if keep else ():
                for each in self._folders_of(old):
                    _remove(each)

    def _folders_of(self, step: int) -> tuple[Location, Location]:
        return self.root / str(step), self.root / f"{step}.again"

    def _move_into_place(self, step: int) -> None:
        """By copies, since an object store cannot rename a folder."""
        plain, again = self._folders_of(step)
        if (number := _number_of(again)) is None or _is_link(plain):
            return
        _remove(plain)
        plain.make_folder()
        for name in filter(_DATA.fullmatch, again.names()):
            self.root.fs.cp_file((again / name).path, (plain / name).path)
            (plain / name).flush()
        _seal(plain, number)
        _remove(again)


def _number_of(folder: Location) -> int | None:
    """None unless it is complete. torch_xla's own saves are older than any of Instep's."""
    try:
        return int(folder.fs.cat_file((folder / _SEAL).path))
    except (FileNotFoundError, NotADirectoryError):
        return 0 if (folder / _TORCH_XLAS_SEAL).is_file() else None
    except ValueError:
        raise ValueError(f"{folder / _SEAL} is damaged. Write a number into it.") from None


def _seal(folder: Location, number: int) -> None:
    draft = folder / f"{_SEAL}.new"
    folder.fs.pipe_file(draft.path, str(number).encode())
    draft.flush()
    folder.flush()
    folder.fs.mv(draft.path, (folder / _SEAL).path)
    folder.flush()
    folder.parent.flush()


def _is_link(folder: Location) -> bool:
    return folder.is_local and os.path.islink(folder.path)


def _remove(folder: Location) -> None:
    """Only the files of a save, the seal first. A link leads to another run's."""
    if _is_link(folder):
        return
    names = folder.names()
    for name in [*names & {_SEAL, _TORCH_XLAS_SEAL}, *filter(_DATA.fullmatch, names)]:
        folder.fs.rm_file((folder / name).path)
    if folder.is_folder() and not folder.names():
        folder.fs.rmdir(folder.path)

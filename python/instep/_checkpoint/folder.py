"""A checkpoint's folder: numbered saves, each of which one rename makes complete.

A save has a manifest, under one of three names, for as long as it has parts. So parts without one
are damage, and not the remains of a kill.
"""

import contextlib
import glob
import json
import os
import re
import time
import uuid
from dataclasses import dataclass
from typing import Any

from instep._checkpoint.drafts import remove_drafts
from instep._checkpoint.part import VERSION, Part, check_version
from instep._checkpoint.runs import Run, go_on_from
from instep._checkpoint.tensor_file import Location

_COMPLETE = "checkpoint.json"
_PENDING = "pending.json"
_DISCARDED = "discarded.json"
_SAVE = re.compile(r"save-(\d{6}|[1-9]\d{6,})")
_PART = re.compile(r"part-\d{5,}\.safetensors")
# How long a network file system may take to show what another host wrote.
_PATIENCE_SECONDS = 65.0


@dataclass(frozen=True)
class Manifest:
    version: int
    id: str
    parts: int
    run: Run

    @staticmethod
    def read(file: Location) -> "Manifest":
        try:
            fields = file.read_json()
            version, identity, parts = (fields.get(key) for key in ("version", "id", "parts"))
            if type(version) is not int or type(identity) is not str or type(parts) is not int:
                raise ValueError("it lacks a version, an id or the number of parts")
            return Manifest(version, identity, parts, Run.of(fields))
        except FileNotFoundError as error:
            raise ValueError(f"{file} is missing. Put it back, or name an older save.") from error
        except ValueError as error:
            raise ValueError(f"{file} is damaged: {error}.") from error


@dataclass(frozen=True)
class Save:
    root: Location
    name: str
    id: str
    parts: int
    run: Run

    @property
    def folder(self) -> Location:
        return self.root / self.name

    def part(self, ordinal: int) -> Location:
        return _part(self.folder, ordinal)

    def check_shared(self, timeout: float) -> None:
        deadline = time.monotonic() + min(timeout / 2, _PATIENCE_SECONDS)
        while not self._is_visible():
            if time.monotonic() > deadline:
                raise OSError(
                    f"save: the first replica's {self.root} cannot be seen from here. Give every "
                    'replica one path on a shared disk or a URL, or pass writers="each".'
                )
            time.sleep(0.1)

    def _is_visible(self) -> bool:
        try:
            return self.id.encode() in self.root.fs.cat_file((self.folder / _PENDING).path)
        except FileNotFoundError:
            return False

    def is_pending(self) -> bool:
        return (self.folder / _PENDING).is_file()

    def is_written(self) -> bool:
        return all(self.part(ordinal).is_file() for ordinal in range(self.parts))

    def give_up(self) -> None:
        """Tells the first replica not to wait. Renaming a file works on a full disk too."""
        with contextlib.suppress(OSError):
            _rename(self.folder, _PENDING, _DISCARDED)

    def discard(self) -> None:
        _remove_remains(self.folder)

    def commit(self, keep: int | None) -> None:
        if (self.folder / _COMPLETE).is_file():
            return
        _rename(self.folder, _PENDING, _COMPLETE)
        self.root.flush()
        if keep is not None:
            with contextlib.suppress(OSError):  # The save is good, and the next one tries again.
                _prune(self.root, keep, self.run)


def check_root(root: Location) -> None:
    if root.is_file():
        raise FileExistsError(f"save: {root} is a file, and a checkpoint is a folder. Remove it.")
    if not root.is_local and glob.has_magic(root.path):
        raise ValueError(
            f"save: {root} has one of * ? [ in it, so fsspec would take it for a pattern and "
            "change other folders. Choose a name without them."
        )


def begin(root: Location, parts: int, run: Run) -> tuple[str, str]:
    """Makes the folder of the next save. Returns its name and its id."""
    found = {number: (folder, folder.names()) for number, folder in _numbered(root)}
    last = max((number for number, (_, names) in found.items() if _is_a_save(names)), default=0)
    for number, (folder, _) in found.items():
        if number <= last:
            _remove_remains(folder)
    number = last + 1
    while number in found and (found[number][1] or found[number][0].is_file()):
        number += 1  # Somebody else has that name.
    name, identity = f"save-{number:06}", uuid.uuid4().hex
    manifest = root / name / _PENDING
    (root / name).make_folder()
    text = json.dumps({"version": VERSION, "id": identity, "parts": parts, **run.fields})
    root.fs.pipe_file(manifest.path, text.encode())
    manifest.flush()
    return name, identity


def newest(root: Location) -> str:
    """The path from `root` to the save to load. `root` may be one save's own folder."""
    for _, folder in reversed(_numbered(root)):
        if _was_completed(folder.names()):
            return folder.name
    if _was_completed(root.names()):
        return ""
    root.check_bucket()
    raise FileNotFoundError(f"There is no complete checkpoint at {root}.")


def go_on_from_save(folder: Location, given: dict[str, Any], run: Run) -> None:
    """Makes a save that was loaded, and those that led to it, this run's own."""
    if match := _SAVE.fullmatch(folder.name):
        go_on_from(folder.parent, given, run, int(match[1]))


def open_parts(folder: Location) -> tuple[list[Part], Run]:
    file = folder / _COMPLETE
    manifest = Manifest.read(file)
    check_version(manifest.version, file)
    parts = []
    for ordinal in range(max(manifest.parts, 1)):
        # Not FileNotFoundError, which scripts take to mean that they should start afresh.
        if not _part(folder, ordinal).is_file():
            raise ValueError(f"{_part(folder, ordinal)} is missing, though {file} lists it.")
        part = Part(_part(folder, ordinal))
        expected = {"id": manifest.id, "ordinal": ordinal, "parts": manifest.parts}
        if any(part.record.get(key) != value for key, value in expected.items()):
            raise ValueError(f"{part.file} does not belong with {file}.")
        parts.append(part)
    return parts, manifest.run


def _part(folder: Location, ordinal: int) -> Location:
    return folder / f"part-{ordinal:05}.safetensors"


def _numbered(root: Location) -> list[tuple[int, Location]]:
    """All that is named like a save, oldest first."""
    root.fs.invalidate_cache()
    numbers = sorted(int(match[1]) for match in map(_SAVE.fullmatch, root.names()) if match)
    return [(number, root / f"save-{number:06}") for number in numbers]


def _is_a_save(names: set[str]) -> bool:
    return bool(names & {_COMPLETE, _PENDING, _DISCARDED}) or any(map(_PART.fullmatch, names))


def _was_completed(names: set[str]) -> bool:
    """Also true of a save that has lost its manifest since."""
    return _COMPLETE in names or (_is_a_save(names) and not names & {_PENDING, _DISCARDED})


def _writer(manifest: Location) -> Run | None:
    """None if it is no manifest."""
    try:
        return Manifest.read(manifest).run
    except ValueError:
        return None


def _is_own_folder(folder: Location) -> bool:
    """A link leads to another run's files."""
    return folder.is_folder() and not (folder.is_local and os.path.islink(folder.path))


def _rename(folder: Location, old: str, new: str) -> None:
    folder.fs.mv((folder / old).path, (folder / new).path)
    folder.flush()


def _prune(root: Location, keep: int, run: Run) -> None:
    own = [
        folder
        for number, folder in _numbered(root)
        if _is_own_folder(folder)
        and (writer := _writer(folder / _COMPLETE))
        and run.owns(writer, number)
    ]
    for old in own[:-keep]:
        _rename(old, _COMPLETE, _DISCARDED)
        _remove_remains(old)


def _remove_remains(folder: Location) -> None:
    """Removes our own files, if a manifest says that they are of no use. That goes last."""
    # What is left by a kill in between, or by a failure, is removed by the next save.
    with contextlib.suppress(OSError):
        names = folder.names()
        marks = [folder / name for name in names & {_PENDING, _DISCARDED}]
        # A kill or a full disk can leave a manifest empty.
        are_ours = all(_writer(mark) or not mark.fs.size(mark.path) for mark in marks)
        if _was_completed(names) or not are_ours or not _is_own_folder(folder):
            return
        if marks:
            if folder.is_local:
                remove_drafts(folder.path)
            for file in [folder / name for name in names if _PART.fullmatch(name)] + marks:
                folder.fs.rm_file(file.path)
        if folder.is_folder() and not folder.names():  # An object store's is gone already.
            folder.fs.rmdir(folder.path)

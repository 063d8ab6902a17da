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

from instep._checkpoint.part import VERSION, Part, check_version
from instep._tensor_file import Location, remove_drafts

_COMPLETE = "checkpoint.json"
_PENDING = "pending.json"
_DISCARDED = "discarded.json"
_PART = re.compile(r"part-\d{5,}\.safetensors")
# How long a network file system may take to show what another host wrote.
_PATIENCE_SECONDS = 65.0


@dataclass(frozen=True)
class Save:
    root: Location
    name: str
    id: str
    parts: int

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
                _prune(self.root, keep)


def begin(root: Location, parts: int) -> tuple[str, str]:
    """Makes the folder of the next save. Returns its name and its id."""
    if root.is_file():
        raise FileExistsError(f"save: {root} is a file, and a checkpoint is a folder. Remove it.")
    if not root.is_local and glob.has_magic(root.path):
        raise ValueError(
            f"save: {root} has one of * ? [ in it, so fsspec would take it for a pattern and "
            "change other folders. Choose a name without them."
        )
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
    root.fs.makedirs((root / name).path, exist_ok=True)
    text = json.dumps({"version": VERSION, "id": identity, "parts": parts})
    root.fs.pipe_file(manifest.path, text.encode())
    manifest.flush()
    return name, identity


def newest(root: Location) -> str:
    """The path from `root` to the save to load. `root` may be one save's own folder."""
    for _, folder in reversed(_numbered(root)):
        if _was_completed(folder.names()):
            return folder.path.rpartition("/")[2]
    if _was_completed(root.names()):
        return ""
    raise FileNotFoundError(f"There is no complete checkpoint at {root}.")


def open_parts(folder: Location) -> list[Part]:
    file = folder / _COMPLETE
    try:
        manifest = json.loads(file.fs.cat_file(file.path))
        version, identity, count = manifest["version"], manifest["id"], int(manifest["parts"])
    except FileNotFoundError as error:
        raise ValueError(f"{file} is missing. Put it back, or name an older save.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged: {error!r}.") from error
    check_version(version, file)
    parts = []
    for ordinal in range(max(count, 1)):
        # Not FileNotFoundError, which scripts take to mean that they should start afresh.
        if not _part(folder, ordinal).is_file():
            raise ValueError(f"{_part(folder, ordinal)} is missing, though {file} lists it.")
        part = Part(_part(folder, ordinal))
        if [part.record[key] for key in ("id", "ordinal", "parts")] != [identity, ordinal, count]:
            raise ValueError(f"{part.file} does not belong with {file}.")
        parts.append(part)
    return parts


def _part(folder: Location, ordinal: int) -> Location:
    return folder / f"part-{ordinal:05}.safetensors"


def _numbered(root: Location) -> list[tuple[int, Location]]:
    """All that is named like a save, oldest first."""
    root.fs.invalidate_cache()
    names = (name for name in root.names() if re.fullmatch(r"save-(\d{6}|[1-9]\d{6,})", name))
    numbers = sorted(int(name.removeprefix("save-")) for name in names)
    return [(number, root / f"save-{number:06}") for number in numbers]


def _is_a_save(names: set[str]) -> bool:
    return bool(names & {_COMPLETE, _PENDING, _DISCARDED}) or any(map(_PART.fullmatch, names))


def _was_completed(names: set[str]) -> bool:
    """Also true of a save that has lost its manifest since."""
    return _COMPLETE in names or (_is_a_save(names) and not names & {_PENDING, _DISCARDED})


def _is_manifest(file: Location) -> bool:
    try:
        return {"version", "id", "parts"} <= set(json.loads(file.fs.cat_file(file.path)).keys())
    except (FileNotFoundError, ValueError, AttributeError):
        return False


def _is_own_folder(folder: Location) -> bool:
    """A link leads to another run's files."""
    return folder.is_folder() and not (folder.is_local and os.path.islink(folder.path))


def _rename(folder: Location, old: str, new: str) -> None:
    folder.fs.mv((folder / old).path, (folder / new).path)
    folder.flush()


def _prune(root: Location, keep: int) -> None:
    folders = (folder for _, folder in _numbered(root) if _is_own_folder(folder))
    for old in [folder for folder in folders if _is_manifest(folder / _COMPLETE)][:-keep]:
        _rename(old, _COMPLETE, _DISCARDED)
        _remove_remains(old)


def _remove_remains(folder: Location) -> None:
    """Removes our own files, if a manifest says that they are of no use. That goes last."""
    # What is left by a kill in between, or by a failure, is removed by the next save.
    with contextlib.suppress(OSError):
        names = folder.names()
        marks = [folder / name for name in names & {_PENDING, _DISCARDED}]
        # A kill or a full disk can leave a manifest empty.
        are_ours = all(_is_manifest(mark) or not mark.fs.size(mark.path) for mark in marks)
        if _was_completed(names) or not are_ours or not _is_own_folder(folder):
            return
        if marks:
            remove_drafts(folder)
            for file in [folder / name for name in names if _PART.fullmatch(name)] + marks:
                folder.fs.rm_file(file.path)
        if folder.is_folder() and not folder.names():  # An object store's is gone already.
            folder.fs.rmdir(folder.path)

"""A checkpoint's folder: numbered saves, each of which one rename makes complete."""

import contextlib
import json
import re
import time
import uuid
from dataclasses import dataclass

from instep._checkpoint.part import VERSION, Part, check_version
from instep._tensor_file import Location

_COMPLETE = "checkpoint.json"
_PENDING = "pending.json"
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
                    'replica one path on a shared disk or a URL, or pass writers="first".'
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
        """Tells the first replica not to wait. Removing a file works on a full disk too."""
        with contextlib.suppress(OSError):
            self.root.fs.rm_file((self.folder / _PENDING).path)

    def discard(self) -> None:
        if not _is_complete(self.folder):
            _remove(self.folder)

    def commit(self, keep: int | None) -> None:
        if _is_complete(self.folder):
            return
        self.root.fs.mv((self.folder / _PENDING).path, (self.folder / _COMPLETE).path)
        self.folder.flush()
        self.root.flush()
        if keep is not None:
            for old in _complete_saves(self.root)[:-keep]:
                _remove(old)


def begin(root: Location, parts: int) -> tuple[str, str]:
    """Makes the folder of the next save. Returns its name and its id."""
    if root.is_file():
        raise FileExistsError(f"save: {root} is a file, and a checkpoint is a folder. Remove it.")
    saves = _saves(root)
    for save in saves.values():
        if not _is_complete(save):
            _remove(save)
    name, identity = f"save-{max(saves, default=0) + 1:06}", uuid.uuid4().hex
    manifest = root / name / _PENDING
    root.fs.makedirs((root / name).path, exist_ok=True)
    text = json.dumps({"version": VERSION, "id": identity, "parts": parts})
    root.fs.pipe_file(manifest.path, text.encode())
    manifest.flush()
    return name, identity


def newest(root: Location) -> str:
    """The path from `root` to the save to load. `root` may be one save's own folder."""
    if saves := _complete_saves(root):
        return saves[-1].path.rpartition("/")[2]
    if _is_complete(root):
        return ""
    raise FileNotFoundError(f"There is no complete checkpoint at {root}.")


def open_parts(folder: Location) -> list[Part]:
    file = folder / _COMPLETE
    try:
        manifest = json.loads(file.fs.cat_file(file.path))
        version, identity, count = manifest["version"], manifest["id"], int(manifest["parts"])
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


def _saves(root: Location) -> dict[int, Location]:
    root.fs.invalidate_cache()
    paths = root.fs.ls(root.path, detail=False) if root.is_folder() else []
    matches = (re.search(r"/(save-(\d{6,}))/?$", path) for path in paths)
    return {int(match[2]): root / match[1] for match in matches if match}


def _complete_saves(root: Location) -> list[Location]:
    return [save for _, save in sorted(_saves(root).items()) if _is_complete(save)]


def _is_complete(folder: Location) -> bool:
    return (folder / _COMPLETE).is_file()


def _remove(folder: Location) -> None:
    # What is left by a kill in between, or by a failure, is removed by the next save.
    with contextlib.suppress(OSError):
        if _is_complete(folder):
            folder.fs.rm_file((folder / _COMPLETE).path)
        folder.fs.rm(folder.path, recursive=True)

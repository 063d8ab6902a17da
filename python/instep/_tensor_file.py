"""Safetensors files on any of fsspec's file systems."""

import hashlib
import json
import math
import os
import shutil
import tempfile
from dataclasses import dataclass
from typing import Any

import fsspec
import safetensors.torch
import torch
from torch import Tensor

PathLike = str | os.PathLike[str]

DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32,
    "U64": torch.uint64, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32,
    "I64": torch.int64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64,
    "C64": torch.complex64,
}  # fmt: skip

_LONGEST_HEADER = 100_000_000  # The format's own limit.
_SCRATCH = ".writing-"


@dataclass(frozen=True)
class Location:
    """A file or a folder."""

    fs: Any
    path: str

    @staticmethod
    def of(path: PathLike) -> "Location":
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise TypeError(f"Expected a path or a URL, not {path!r:.80}.")
        location = Location(*fsspec.url_to_fs(os.fspath(path)))
        location.fs.invalidate_cache()
        return location

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    @property
    def parent(self) -> "Location":
        return Location(self.fs, os.path.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return "file" in self.fs.protocol

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_folder(self) -> bool:
        return self._kind() == "directory"

    def _kind(self) -> str | None:
        # fsspec's own isfile and isdir take any failure to mean that nothing is there.
        self.fs.invalidate_cache(self.path)
        try:
            return str(self.fs.info(self.path)["type"])
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names(self) -> set[str]:
        """Of what is in the folder, if it is one."""
        try:
            paths = self.fs.ls(self.path, detail=False) if self.is_folder() else []
        except FileNotFoundError:
            return set()
        # An object store may list the folder's own marker.
        inner = (path.rstrip("/") for path in paths if path.strip("/") != self.path.strip("/"))
        return {os.path.basename(path) for path in inner}

    def flush(self) -> None:
        """Makes a file's bytes, or a folder's names, outlast a power cut."""
        if self.is_local:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def write_tensors(file: Location, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """The file appears whole or not at all."""
    folder = file.parent
    file.fs.makedirs(folder.path, exist_ok=True)
    # An object store shows an upload only once it is complete.
    beside = folder.path if file.is_local else None
    # Named after the file, so that its next writer finds what a kill left.
    mark = hashlib.sha256(os.fsencode(os.path.basename(file.path))).hexdigest()[:16]
    remove_drafts(folder, mark)
    with tempfile.TemporaryDirectory(prefix=f"{_SCRATCH}{mark}-", dir=beside) as scratch:
        draft = os.path.join(scratch, "draft")
        with open(draft, "wb"):
            mode = os.stat(draft).st_mode  # The user's umask, which safetensors ignores.
        try:
            safetensors.torch.save_file(tensors, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {file}: {error}") from error
        if file.is_local:
            os.chmod(draft, mode)
            Location(file.fs, draft).flush()
            os.replace(draft, file.path)
            folder.flush()
        else:
            file.fs.put_file(draft, file.path)


def remove_drafts(folder: Location, mark: str = "") -> None:
    """Removes what killed writers left: all of it, or that of the file with `mark`."""
    for name in folder.names() if folder.is_local else ():
        if name.startswith(_SCRATCH + mark):
            shutil.rmtree((folder / name).path, ignore_errors=True)


@dataclass(frozen=True)
class Entry:
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int


class TensorFile:
    """Reads ranges of rows. The library's reader takes only local files, and maps them whole."""

    def __init__(self, file: Location) -> None:
        self.file = file
        self.entries: dict[str, Entry] = {}
        size = file.fs.size(file.path)
        try:
            length = int.from_bytes(self._bytes(0, 8), "little")
            if length > min(size - 8, _LONGEST_HEADER):
                raise ValueError("its header is cut short, or it is not safetensors")
            header = json.loads(self._bytes(8, length))
            self.metadata: dict[str, str] = dict(header.pop("__metadata__", None) or {})
            expected = 8 + length
            for key, entry in header.items():
                dtype, shape = DTYPES[entry["dtype"]], tuple(map(int, entry["shape"]))
                start, end = map(int, entry["data_offsets"])
                if min((start, *shape)) < 0 or end - start != math.prod(shape) * dtype.itemsize:
                    raise ValueError(f"the size of {key} does not fit its shape")
                self.entries[key] = Entry(dtype, shape, 8 + length + start)
                expected += end - start
            if size != expected:
                raise ValueError(f"it has {size} bytes, and its header says {expected}")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            reason = error if type(error) is ValueError else f"its header is unreadable ({error!r})"
            raise ValueError(f"{file} is damaged: {reason}.") from error

    def read(self, key: str, rows: range | None = None) -> Tensor:
        entry = self.entries[key]
        shape = entry.shape if rows is None else (len(rows), *entry.shape[1:])
        skipped = 0 if rows is None else rows.start * math.prod(shape[1:]) * entry.dtype.itemsize
        tensor = torch.empty(shape, dtype=entry.dtype, device="cpu")
        with self.file.fs.open(self.file.path, "rb", cache_type="none") as stream:
            stream.seek(entry.offset + skipped)
            if tensor.nbytes and stream.readinto(bytes_of(tensor)) != tensor.nbytes:
                raise ValueError(f"{self.file} is damaged: {key} is cut short.")
        return tensor

    def _bytes(self, start: int, count: int) -> bytes:
        return bytes(self.file.fs.cat_file(self.file.path, start, start + count))


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data

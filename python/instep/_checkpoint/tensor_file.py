"""Safetensors files on any of fsspec's file systems."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import fsspec
import safetensors.torch
import torch
from torch import Tensor

from instep._checkpoint import bounded_json
from instep._checkpoint.drafts import draft_beside, draft_to_upload

PathLike = str | os.PathLike[str]

DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32,
    "U64": torch.uint64, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32,
    "I64": torch.int64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64,
    "C64": torch.complex64,
}  # fmt: skip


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
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def canonical(self) -> str:
        """The same for every spelling of it."""
        return os.path.realpath(self.path) if self.is_local else str(self).rstrip("/")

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

    def make_folder(self) -> None:
        # A bucket has no real folders, and `makedirs` would create a bucket that was mistyped.
        if self._bucket():
            self.check_bucket()
        else:
            self.fs.makedirs(self.path, exist_ok=True)

    def check_bucket(self) -> None:
        bucket = self._bucket()
        with contextlib.suppress(PermissionError):  # Keys may be good for one prefix alone.
            if bucket and not bucket.is_folder():
                # Not FileNotFoundError, which scripts take to mean that they should start afresh.
                raise OSError(f"There is no bucket {bucket}. Check its name, or create it first.")

    def _bucket(self) -> "Location | None":
        split = getattr(self.fs, "split_path", None)  # As s3fs, gcsfs and adlfs have.
        return Location(self.fs, split(self.path)[0]) if split else None

    def read(self, start: int, count: int) -> bytes:
        # By keyword: s3fs's second argument is a version.
        return bytes(self.fs.cat_file(self.path, start=start, end=start + count)) if count else b""

    def read_json(self) -> dict[str, Any]:
        self.fs.invalidate_cache(self.path)
        bounded_json.check_size(size := self.fs.size(self.path))
        return bounded_json.parse_object(self.read(0, size))

    def flush(self) -> None:
        """Makes a file's bytes, or a folder's names, outlast a power cut."""
        if self.is_local:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def write_tensors(file: Location, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """The file appears whole or not at all, in a folder that exists."""
    # An upper bound, with 21 characters for each number of an entry.
    entries = (len(json.dumps(key)) + 100 + 21 * each.dim() for key, each in tensors.items())
    if (size := len(json.dumps(metadata)) + sum(entries) + 32) > bounded_json.MOST_BYTES:
        raise ValueError(
            f"Cannot write {file}: its header would have {size:,} bytes, over the limit of "
            f"{bounded_json.MOST_BYTES:,}. Keep large values in a few tensors, not in lists "
            "or strings."
        )
    # An object store shows an upload only once it is complete.
    with draft_beside(file.path) if file.is_local else draft_to_upload() as draft:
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
            file.parent.flush()
        else:
            file.fs.put_file(draft, file.path)


@dataclass(frozen=True)
class Entry:
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int


class TensorFile:
    """Reads ranges of rows. The library's reader takes only local files, and maps them whole."""

    def __init__(self, file: Location) -> None:
        self.file = file
        try:
            header, end = _read_header(file)
        except (ValueError, safetensors.SafetensorError) as error:
            raise ValueError(f"{file} is damaged, or is not safetensors: {error}.") from error
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self.entries: dict[str, Entry] = {}
        for key, entry in header.items():
            if not isinstance(entry, dict) or str(entry["dtype"]) not in DTYPES:
                raise ValueError(f"{file} holds {key} in none of the dtypes {', '.join(DTYPES)}.")
            offset = end + entry["data_offsets"][0]
            self.entries[key] = Entry(DTYPES[entry["dtype"]], tuple(entry["shape"]), offset)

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


def _read_header(file: Location) -> tuple[dict[str, Any], int]:
    """The header, once the library has accepted it, and where it ends."""
    size = file.fs.size(file.path)
    prefix = file.read(0, min(size, 8))
    bounded_json.check_size(length := int.from_bytes(prefix, "little"))
    if length > size - 8:
        raise ValueError("its header is cut short")
    text = file.read(8, length)
    # PyTorch's reader would map the file writable, which counts against the host's memory.
    with _as_local(file, prefix + text, size) as path, safetensors.safe_open(path, "numpy"):
        return bounded_json.parse_object(text), 8 + length


@contextlib.contextmanager
def _as_local(file: Location, head: bytes, size: int) -> Iterator[str]:
    """In place of a remote file: one as long, with its header and then a hole."""
    with open(file.path, "rb") if file.is_local else open(os.memfd_create("header"), "wb") as local:
        if not file.is_local:
            local.write(head)
            local.truncate(size)
        yield f"/proc/self/fd/{local.fileno()}"


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data

"""The file that one replica writes: boxes of tensors, and a record that says what they are."""

import json
import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from instep._checkpoint import bounded_json
from instep._checkpoint.encoding import Stored
from instep._checkpoint.tensor_file import Location, TensorFile, bytes_of, write_tensors
from instep._sharding.layout import Layout, overlap
from instep._sharding.whole import scatter

VERSION = 2


@dataclass(frozen=True)
class Chunk:
    """A box of a whole tensor, on the CPU."""

    name: str
    start: tuple[int, ...]
    values: Tensor
    is_whole: bool
    replica: int = 0  # As in Stored.


def write_part(file: Location, chunks: Iterable[Chunk], record: dict[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}
    boxes = {}
    for chunk in chunks:
        key = chunk.name if chunk.is_whole else f"{chunk.name}@{list(chunk.start)}"
        # The record has the true name, so the key need only be one that safetensors can keep.
        key = key.encode(errors="replace").decode()
        while key in tensors or key == "__metadata__":
            key += "'"
        tensors[key] = chunk.values
        boxes[key] = {"name": chunk.name, "start": chunk.start, "crc32": checksum_of(chunk.values)}
        if chunk.replica:
            boxes[key]["replica"] = chunk.replica
    text = json.dumps({"version": VERSION, **record, "boxes": boxes}, allow_nan=False)
    checksum = str(zlib.crc32(text.encode()))
    write_tensors(file, tensors, {"format": "pt", "instep": text, "instep_crc32": checksum})


def check_version(version: Any, file: Location) -> None:
    if version not in range(1, VERSION + 1):
        raise ValueError(
            f"{file} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade instep."
        )


def checksum_of(values: Tensor) -> int:
    """It covers the dtype and shape too, which are in the file's header."""
    description = f"{str(values.dtype).removeprefix('torch.')}{list(values.shape)}"
    return zlib.crc32(bytes_of(values), zlib.crc32(description.encode()))


class Part:
    def __init__(self, file: Location) -> None:
        self.file = file
        self._tensors = TensorFile(file)
        metadata = self._tensors.metadata
        if "instep" not in metadata:
            raise ValueError(
                f"{file} was not written by instep.save. For a file of weights alone, use "
                "instep.parallelize(model, mesh, weights=path)."
            )
        text = metadata["instep"].encode()
        try:
            if metadata.get("instep_crc32") != str(zlib.crc32(text)):
                raise ValueError("its record fails its checksum")
            self.record = bounded_json.parse_object(text)
        except ValueError as error:
            raise ValueError(f"{file} is damaged: {error}.") from error
        check_version(self.record.get("version"), file)
        self.boxes: dict[str, Any] = self.record.get("boxes", {})
        if strays := self.boxes.keys() ^ self._tensors.entries.keys():
            raise ValueError(f"{file} is damaged: {min(strays)} was added or removed.")
        self._unverified = set(self.boxes)

    def shape_of(self, key: str) -> tuple[int, ...]:
        return self._tensors.entries[key].shape

    def read(self, key: str) -> Tensor:
        values = self._tensors.read(key)
        if checksum_of(values) != self.boxes[key]["crc32"]:
            raise ValueError(f"{self.file} is damaged: {key} fails its checksum.")
        self._unverified.discard(key)
        return values

    def verify(self) -> None:
        """Checks the boxes that have not been read."""
        for key in sorted(self._unverified):
            self.read(key)


class Assembler:
    """Builds a replica's part of a tensor from the boxes that overlap it."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._boxes: dict[tuple[str, int], list[tuple[Part, str]]] = {}
        for part in parts:
            for key, box in part.boxes.items():
                self._boxes.setdefault((box["name"], box.get("replica", 0)), []).append((part, key))

    def read(self, stored: Stored, layout: Layout, local_shape: Sequence[int]) -> Tensor:
        missing = sum(math.prod(piece.shape) for piece in layout.pieces)
        needed = []
        for part, key in self._boxes.get((stored.name, stored.replica), ()):
            start = part.boxes[key]["start"]
            found = (overlap(piece, start, part.shape_of(key)) for piece in layout.pieces)
            if count := sum(math.prod(common.shape) for common in found if common):
                needed.append((start, part, key))
                missing -= count
        if missing > 0:
            raise ValueError(
                f"The checkpoint lacks part of {stored.name}. A file that was saved with "
                'writers="each" loads only into the same shards.'
            )
        boxes = ((start, part.read(key)) for start, part, key in needed)
        return scatter(boxes, layout, local_shape, stored.dtype)

"""Short stand-ins for samples and batches, which replicas can compare."""

import collections
import hashlib
import io
import pickle
from typing import Any

import torch
from torch import Tensor

from instep._base.native import core
from instep._base.trees import leaves_of
from instep._data.rows import cut, row_count

# Enough to see the overlap of two shuffles of half a million samples.
_ROWS_WATCHED = 4096


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        dense = value if value.layout == torch.strided else value.to_dense()
        return f"{value.dtype}{list(value.shape)}{core.checksum(dense.cpu().contiguous())}"


def digest_of(value: Any) -> bytes:
    with io.BytesIO() as file:
        pickler = _Pickler(file)
        pickler.fast = True  # Equal values then give equal bytes, whichever of them are one object.
        try:
            pickler.dump(value)
        except (pickle.PicklingError, TypeError, ValueError, AttributeError, RecursionError):
            return type(value).__name__.encode()
        return hashlib.blake2b(file.getbuffer(), digest_size=8).digest()


def digests_of_leaves(sample: Any) -> tuple[bytes, ...]:
    return tuple(map(digest_of, leaves_of(sample)))


class Overlap:
    """Notices replicas that each go through all the data, in an order of their own."""

    def __init__(self) -> None:
        self._own_count = 0
        self._seen: list[collections.Counter[bytes]] = [collections.Counter() for _ in range(2)]

    def rows_of(self, batches: list[Any]) -> list[bytes]:
        """What this replica tells the others of some batches."""
        rows: list[Any] = []
        for batch in batches:
            if self._own_count + len(rows) < _ROWS_WATCHED:
                count = row_count(batch) or 0
                shown = range(min(count, _ROWS_WATCHED))
                rows += [cut(batch, i, i + 1) for i in shown] or [batch]
        self._own_count += len(rows)
        return [digest_of(leaves_of(row)) for row in rows]

    def is_beyond_chance(self, *rows_of_two: list[bytes]) -> bool:
        """Split data that has duplicates has about as many within a replica as between two."""
        for seen, rows in zip(self._seen, rows_of_two, strict=True):
            seen.update(rows)
        first, second = self._seen
        if not any(rows_of_two):
            return False
        between = len(first.keys() & second.keys())
        within = first.total() + second.total() - len(first) - len(second)
        if not within:
            return between > 16 or 2 * between > min(len(first), len(second)) > 1
        return between > 8 * within + 16 or (first == second and between > 3)

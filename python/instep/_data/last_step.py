"""Shares out the batches at an epoch's end that are too few for a step."""

import itertools
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, default_collate

from instep._data.rows import columns_of, cut, join, row_count
from instep._runtime.mesh import Group

_NO_ROWS = "their samples do not lie along the first dimension of every part"


def spans(counts: list[int], wanted: int) -> list[tuple[int, tuple[int, int]]]:
    """Cuts batches of these sizes into that many, and mixes none: each is a batch and its rows."""
    parts = [1] * len(counts)
    for _ in range(wanted - len(counts)):
        parts[max(range(len(parts)), key=lambda i: counts[i] / (parts[i] + 1))] += 1
    return [
        (place, span)
        for place, (count, part) in enumerate(zip(counts, parts, strict=True))
        for span in itertools.pairwise(count * i // part for i in range(part + 1))
    ]


@dataclass
class LastStep:
    data: Group
    source: Any
    # Whether some batch has had as many rows as the source puts samples in one.
    has_seen_size: bool = False

    @property
    def joins_the_one_before(self) -> bool:
        """Batches of one sample cannot be cut, so they join others."""
        return getattr(self.source, "batch_size", None) == 1

    def note(self, batch: Any) -> None:
        size = getattr(self.source, "batch_size", None)
        self.has_seen_size = self.has_seen_size or size is None or row_count(batch) == size

    def rows_in(self, batch: Any) -> int:
        """Raises if they are not its samples."""
        size, rows = getattr(self.source, "batch_size", None), row_count(batch)
        # What a DataLoader does not batch may be single samples, and a vector may be a sequence.
        may_be_sample = size is None and isinstance(self.source, DataLoader)
        is_vector = all(getattr(column, "ndim", 1) == 1 for column in columns_of(batch))
        if not rows or rows > (size or rows) or (may_be_sample and is_vector):
            raise self._refusal(_NO_ROWS)
        return rows

    def own_batches(self, before: list[Any], rest: list[Any]) -> list[Any]:
        """This rank's batches of the last steps.

        `before` holds its batch of the last full step, if there was one, and `rest` what is left.
        """
        rank, ranks = self.data.rank, self.data.size
        counts = [self.rows_in(batch) for batch in rest]
        for batch in rest:
            self.note(batch)
        # A collator may put time first.
        if not self.has_seen_size and getattr(self.source, "collate_fn", None) != default_collate:
            raise self._refusal(_NO_ROWS)
        pieces = [cut(rest[i], *span) for i, span in spans(counts, min(ranks, sum(counts)))]
        if len(pieces) == ranks:
            return [*before, pieces[rank]]
        if not before:
            raise ValueError(
                f"loader: {sum(counts)} samples are too few for {ranks} replicas. "
                "Use more data or fewer replicas."
            )
        if self.joins_the_one_before:
            try:
                return [join(before[0], pieces[rank])] if rank < len(pieces) else before
            except ValueError:
                raise self._refusal("their single samples differ in shape") from None
        if rank < len(pieces):
            return [*before, pieces[rank]]
        if (rows := self.rows_in(before[0])) < 2:
            raise self._refusal("they hold one sample each")
        return [cut(before[0], 0, rows - 1), cut(before[0], rows - 1, rows)]

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"loader: the batches do not divide among {self.data.size} replicas, and the last "
            f"cannot be shared, since {reason}. Make their number a multiple of {self.data.size}, "
            "or pass drop_last=True to instep.loader."
        )

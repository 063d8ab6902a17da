"""Copies boxes between a whole tensor's pieces, however each side is laid out."""

import math
from collections.abc import Sequence

from torch import Tensor

from instep._layout import Layout, Piece, layout_of


def all_of(shape: Sequence[int]) -> Layout:
    """The layout of a tensor that is held whole."""
    origin = (0,) * len(shape)
    return Layout(tuple(shape), (Piece(origin, origin, tuple(shape)),), ())


def layout_or_whole(tensor: Tensor) -> Layout:
    return layout_of(tensor) or all_of(tensor.shape)


def box(start: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))


def overlap(piece: Piece, start: Sequence[int], shape: Sequence[int]) -> Piece | None:
    """The part of `piece` that lies in a box of the whole tensor."""
    first = tuple(map(max, piece.start, start))
    ends = (
        min(a.stop, b.stop)
        for a, b in zip(box(piece.start, piece.shape), box(start, shape), strict=True)
    )
    sizes = tuple(end - at for at, end in zip(first, ends, strict=True))
    if any(size <= 0 for size in sizes):
        return None
    shifts = zip(piece.local_start, first, piece.start, strict=True)
    return Piece(first, tuple(local + at - old for local, at, old in shifts), sizes)


def fill(local: Tensor, layout: Layout, source: Tensor, start: Sequence[int]) -> int:
    """Copies what `local` holds of `source`, a box at `start`. Returns how many elements."""
    copied = 0
    for piece in layout.pieces:
        if common := overlap(piece, start, source.shape):
            within = [at - first for at, first in zip(common.start, start, strict=True)]
            local[box(common.local_start, common.shape)] = source[box(within, common.shape)]
            copied += math.prod(common.shape)
    return copied

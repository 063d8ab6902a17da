"""Which part of a whole tensor a replica holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from instep._runtime.mesh import Group

# Inside it, a shard is the plain tensor that this replica holds, as it always is to C++.
locally = torch._C.DisableTorchFunctionSubclass


@dataclass(frozen=True)
class Piece:
    """A box of the whole tensor, and where it lies in the local one."""

    start: tuple[int, ...]
    local_start: tuple[int, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """Of a sharded parameter, its gradient, and optimizer state of its shape.

    Local elements that are in no piece are padding, and are zero.
    """

    whole_shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    # The groups whose members hold different pieces. Other replicas hold copies.
    split_over: tuple[Group, ...]
    # Those of them that are for `shard=`, experts and stages. Checkpoints compare the rest's text.
    data: Group | None = field(default=None, repr=False)
    expert: Group | None = field(default=None, repr=False)
    pipeline: Group | None = field(default=None, repr=False)

    @property
    def must_be_gathered(self) -> bool:
        """Whether a layer cannot work on this part, as it can on a tensor's or an expert's."""
        return bool(self.data or self.pipeline)

    @property
    def averaged(self) -> tuple[Group, ...]:
        """The groups whose members each compute a loss of their own."""
        return tuple(filter(None, (self.data, self.expert)))


def layout_of(parameter: Tensor) -> Layout | None:
    """None for a tensor that every replica holds whole."""
    return getattr(parameter, "_instep_layout", None)


def set_layout(parameter: Tensor, layout: Layout) -> None:
    parameter._instep_layout = layout  # type: ignore[attr-defined]


def local_shape(tensor: Tensor) -> torch.Size:
    with locally():
        return tensor.shape


def is_padded(tensor: Tensor, layout: Layout) -> bool:
    """Whether it is so on any replica."""
    parts = math.prod(group.size for group in layout.split_over)
    return local_shape(tensor).numel() * parts != math.prod(layout.whole_shape)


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

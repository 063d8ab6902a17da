"""Which part of a whole tensor a replica holds."""

from dataclasses import dataclass

from torch import Tensor

from instep._mesh import Group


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


def layout_of(parameter: Tensor) -> Layout | None:
    """None for a tensor that every replica holds whole."""
    return getattr(parameter, "_instep_layout", None)


def set_layout(parameter: Tensor, layout: Layout) -> None:
    parameter._instep_layout = layout  # type: ignore[attr-defined]

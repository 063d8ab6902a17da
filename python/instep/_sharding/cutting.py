"""Turns a parameter into this rank's shard of it, along either axis of the mesh."""

import torch
from torch import Tensor

from instep._runtime.mesh import Group
from instep._sharding.layout import Layout, Piece, all_of, layout_or_whole, locally, set_layout
from instep._sharding.shard import as_shard, is_bare
from instep._sharding.whole import own_part

# Of a dimension that holds several things side by side: how many equal ones, or their proportions.
Parts = int | tuple[int, ...]


@torch.no_grad()
def keep_share(
    parameter: Tensor,
    dim: int,
    group: Group,
    parts: Parts = 1,
    on_host: bool = False,
    bare: bool = False,
) -> None:
    """Keeps this rank's share of each of the `parts` along `dim`, padded with zeros."""
    bare = bare or is_bare(parameter)
    with locally():
        within, shape = share_of(all_of(parameter.shape), parameter.shape, dim, group, parts)
        layout, _ = share_of(layout_or_whole(parameter), parameter.shape, dim, group, parts)
        values = parameter.cpu() if on_host and not parameter.is_meta else parameter
        parameter.grad = None
        parameter.data = own_part(values, within, shape).to(parameter.device)
    (set_layout if bare else as_shard)(parameter, layout)


def share_of(
    layout: Layout, shape: tuple[int, ...], dim: int, group: Group, parts: Parts = 1
) -> tuple[Layout, tuple[int, ...]]:
    """The layout and the shape of that share, of a local tensor with these."""
    pieces: list[Piece] = []
    first = length = 0
    for part in sizes_of(parts, shape[dim]):
        share = -(-part // group.size)
        begin, end = (first + min(rank * share, part) for rank in (group.rank, group.rank + 1))
        pieces += filter(None, (_clip(piece, dim, begin, end, length) for piece in layout.pieces))
        first, length = first + part, length + share
    cut = Layout(layout.whole_shape, tuple(pieces), (*layout.split_over, group))
    return cut, _replaced(shape, dim, length)


def sizes_of(parts: Parts, length: int) -> list[int]:
    """They fall short of `length` if it cannot be divided so."""
    proportions = (1,) * parts if isinstance(parts, int) else parts
    return [length * each // sum(proportions) for each in proportions]


def _clip(piece: Piece, dim: int, begin: int, end: int, to: int) -> Piece | None:
    """What of `piece` lies in local[begin:end] along `dim`, once that has moved to `to`."""
    local = piece.local_start[dim]
    first, last = max(local, begin), min(local + piece.shape[dim], end)
    if first >= last:
        return None
    return Piece(
        _replaced(piece.start, dim, piece.start[dim] + first - local),
        _replaced(piece.local_start, dim, to + first - begin),
        _replaced(piece.shape, dim, last - first),
    )


def _replaced(values: tuple[int, ...], dim: int, value: int) -> tuple[int, ...]:
    return (*values[:dim], value, *values[dim + 1 :])

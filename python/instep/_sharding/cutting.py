"""Turns a parameter into this rank's shard of it, along either axis of the mesh."""

import torch
from torch import Tensor

from instep._runtime.mesh import Group
from instep._sharding.layout import Layout, Piece, all_of, layout_or_whole, locally, set_layout
from instep._sharding.shard import as_shard, is_bare
from instep._sharding.whole import own_part


@torch.no_grad()
def keep_share(
    parameter: Tensor,
    dim: int,
    group: Group,
    parts: int = 1,
    on_host: bool = False,
    bare: bool = False,
) -> None:
    """Keeps this rank's share of each of `parts` equal parts along `dim`, padded with zeros."""
    bare = bare or is_bare(parameter)
    with locally():
        within, shape = share_of(all_of(parameter.shape), parameter.shape, dim, group, parts)
        layout, _ = share_of(layout_or_whole(parameter), parameter.shape, dim, group, parts)
        values = parameter.cpu() if on_host and not parameter.is_meta else parameter
        parameter.grad = None
        parameter.data = own_part(values, within, shape).to(parameter.device)
    (set_layout if bare else as_shard)(parameter, layout)


def share_of(
    layout: Layout, shape: tuple[int, ...], dim: int, group: Group, parts: int = 1
) -> tuple[Layout, tuple[int, ...]]:
    """The layout and the shape of that share, of a local tensor with these."""
    part = shape[dim] // parts
    share = -(-part // group.size)
    start = min(group.rank * share, part)
    held = min(share, part - start)
    pieces = tuple(
        kept
        for i in range(parts)
        for piece in layout.pieces
        if (kept := _clip(piece, dim, i * part + start, i * part + start + held, i * share))
    )
    cut = Layout(layout.whole_shape, pieces, (*layout.split_over, group))
    return cut, _replaced(shape, dim, parts * share)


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

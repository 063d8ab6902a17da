"""Turns a parameter into this rank's shard of it, along either axis of the mesh."""

import torch
from torch import Tensor, nn

from instep._layout import Layout, Piece, set_layout
from instep._mesh import Group
from instep._pieces import layout_or_whole


@torch.no_grad()
def keep_share(
    parameter: Tensor, dim: int, group: Group, parts: int = 1, on_host: bool = False
) -> None:
    """Keeps this rank's share of each of `parts` equal parts along `dim`, padded with zeros."""
    layout, part = layout_or_whole(parameter), parameter.size(dim) // parts
    share = -(-part // group.size)
    start = min(group.rank * share, part)
    held = min(share, part - start)
    begins = [i * part + start for i in range(parts)]
    pieces = tuple(
        kept
        for i, begin in enumerate(begins)
        for piece in layout.pieces
        if (kept := _clip(piece, dim, begin, begin + held, i * share))
    )
    values = parameter.cpu() if on_host and not parameter.is_meta else parameter
    padding = (0, 0) * (values.dim() - 1 - dim) + (0, share - held)
    shares = [nn.functional.pad(values.narrow(dim, begin, held), padding) for begin in begins]
    parameter.grad = None
    parameter.data = torch.cat(shares, dim).contiguous().to(parameter.device)
    set_layout(parameter, Layout(layout.whole_shape, pieces, (*layout.split_over, group)))


def _clip(piece: Piece, dim: int, begin: int, end: int, to: int) -> Piece | None:
    """What of `piece` lies in local[begin:end] along `dim`, once that has moved to `to`."""
    local = piece.local_start[dim]
    first, last = max(local, begin), min(local + piece.shape[dim], end)
    if first >= last:
        return None

    def replaced(values: tuple[int, ...], value: int) -> tuple[int, ...]:
        return (*values[:dim], value, *values[dim + 1 :])

    return Piece(
        replaced(piece.start, piece.start[dim] + first - local),
        replaced(piece.local_start, to + first - begin),
        replaced(piece.shape, last - first),
    )

"""The one way from whole tensors to shards, and the one way back."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from instep._runtime.collectives import all_reduce
from instep._sharding.layout import Layout, all_of, box, overlap

# Some of a whole tensor's values, and where in it they start.
Box = tuple[Sequence[int], Tensor]


def scatter(
    boxes: Iterable[Box],
    layout: Layout,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | str = "cpu",
) -> Tensor:
    """The local tensor of `layout`, which has that shape. What no box holds is zero."""
    local = torch.zeros(shape, dtype=dtype, device=device)
    for start, values in boxes:
        for common in filter(None, (overlap(x, start, values.shape) for x in layout.pieces)):
            within = [at - first for at, first in zip(common.start, start, strict=True)]
            local[box(common.local_start, common.shape)] = values[box(within, common.shape)]
    return local


def gather(local: Tensor, layout: Layout) -> Tensor:
    """A copy of the whole tensor, on the CPU. All who hold its pieces must call it."""
    whole = join([(local, layout)])
    for group in layout.split_over if whole.numel() else ():
        # Each element is zero on all members but one, so this keeps every bit.
        merged = all_reduce(whole.view(-1).view(torch.uint8), "or", group)
        whole = merged.view(whole.dtype).view(whole.shape)
    return whole


def join(shards: Sequence[tuple[Tensor, Layout]]) -> Tensor:
    """The whole tensor of shards that are at hand."""
    shape, dtype = shards[0][1].whole_shape, shards[0][0].dtype
    boxes = (each for local, layout in shards for each in boxes_of(local, layout))
    return scatter(boxes, all_of(shape), shape, dtype)


def own_part(whole: Tensor, layout: Layout, shape: Sequence[int]) -> Tensor:
    """On the device of `whole`."""
    return scatter([((0,) * whole.dim(), whole)], layout, shape, whole.dtype, whole.device)


def boxes_of(local: Tensor, layout: Layout) -> Iterator[Box]:
    """They are cut on the CPU, to compile nothing. Those of a CPU tensor are views of it."""
    values = local.detach().cpu()
    return ((x.start, values[box(x.local_start, x.shape)]) for x in layout.pieces)

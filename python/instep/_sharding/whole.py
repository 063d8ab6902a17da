"""The one way from whole tensors to shards, and the one way back."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from instep._base.native import core
from instep._runtime.collectives import all_reduce
from instep._sharding.layout import Layout, all_of, box, locally, overlap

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


def boxes_of(local: Tensor, layout: Layout, device: torch.device | str = "cpu") -> Iterator[Box]:
    """By default they are cut on the CPU, to compile nothing. They may be views of `local`."""
    with locally():
        values = local.detach().to(device)
    return ((x.start, values[box(x.local_start, x.shape)]) for x in layout.pieces)


def refuse_transforms() -> None:
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "torch.func's transforms cannot see through a model's shards. Use torch.autograd.grad, "
            "with create_graph=True for a second derivative, or parallelize along the data axis "
            "alone and without shard=."
        )


def gather_in_step(local: Tensor, layout: Layout) -> Tensor:
    """As `gather`, but recorded on the shard's device, and with one device's gradient.

    Tensor peers compute one loss, so each takes its part of that gradient. Data replicas compute
    their own, so they average.
    """
    refuse_transforms()
    with locally():
        whole: Tensor = _Place.apply(local, layout)  # type: ignore[no-untyped-call]
    # The tensor axis comes last, which tells a split layer that this came from outside.
    for group in () if whole.is_meta else reversed(layout.split_over):
        if group in layout.averaged:
            whole = all_reduce(whole, "sum", group)
        else:
            whole = core.summed(whole, False, group.ordinals)
    return whole


def cut_in_step(whole: Tensor, layout: Layout, shape: Sequence[int]) -> Tensor:
    """The inverse of `gather_in_step`, whose gradient is whole on every replica."""
    core.join_parts(whole)  # An op on a split activation must be the same on all ranks.
    for group in layout.split_over if whole.requires_grad and torch.is_grad_enabled() else ():
        whole = core.copy_to_region(whole, group.ordinals)
    return _Cut.apply(whole, layout, shape)  # type: ignore[no-untyped-call, no-any-return]


def _placed(local: Tensor, layout: Layout) -> Tensor:
    shape = layout.whole_shape
    boxes = boxes_of(local, layout, local.device)
    return scatter(boxes, all_of(shape), shape, local.dtype, local.device)


# They are functions of their own so that a replica with only padding takes part in both passes.
class _Place(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, local: Tensor, layout: Layout) -> Tensor:
        context.layout, context.shape = layout, local.shape
        return _placed(local, layout)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        part = own_part(grad, context.layout, context.shape)
        replicas = math.prod(group.size for group in context.layout.averaged)
        return part / replicas if replicas > 1 else part, None


class _Cut(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, whole: Tensor, layout: Layout, shape: Sequence[int]) -> Tensor:
        context.layout = layout
        return own_part(whole, layout, shape)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _placed(grad, context.layout), None, None

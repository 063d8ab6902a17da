"""Sharded state in SPMD mode: marks on the weights and the batch, from which XLA goes on."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from instep._base.trees import leaves_of
from instep._parallel.blocks import main_stack
from instep._parallel.calls import outside_dynamo
from instep._runtime import spmd
from instep._runtime.spmd import Sharding

# Gives the sharding of a tensor of some rank, of which one dimension is divided.
Divider = Callable[[int, int], Sharding]


def mark_weights(module: nn.Module, divide: Divider) -> None:
    """Divides the longest dimension of each parameter that has no mark yet, and its gradient."""
    for parameter in module.parameters():
        if parameter.device.type != "xla" or parameter.ndim == 0:
            continue
        if spmd.mark_of(parameter) is None:
            longest = parameter.shape.index(max(parameter.shape))
            spmd.mark(parameter, divide(parameter.ndim, longest))
        mark_gradients_of(parameter)


def mark_gradients_of(x: Tensor) -> None:
    """From now on, a leaf's gradient gets the leaf's mark."""
    hooks = x._post_accumulate_grad_hooks or {}
    if x.is_leaf and x.requires_grad and _mark_gradient not in hooks.values():
        x.register_post_accumulate_grad_hook(_mark_gradient)


def mark_output(output: Any, divide: Divider) -> None:
    """Divides a block's batch. Left alone, XLA would divide its work as its weights are."""
    for first in _batched(output)[:1]:
        spmd.mark(first, divide(first.ndim, 0))


def shard_over_all_devices(model: nn.Module) -> None:
    mark_weights(model, _among_all)
    if _mark_inputs not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_mark_inputs, with_kwargs=True)
        for block in main_stack(model)[1]:
            block.register_forward_hook(_mark_block)


def _batched(tree: Any) -> list[Tensor]:
    return [x for x in leaves_of(tree) if isinstance(x, Tensor) and x.is_xla and x.ndim]  # type: ignore[attr-defined]


@functools.cache
def _among_all(rank: int, dim: int) -> Sharding:
    whole = Sharding.whole(rank)
    axes = tuple((0,) if each == dim else () for each in range(rank))
    return Sharding(whole.mesh_shape, whole.devices, axes)


def _mark_gradient(parameter: Tensor) -> None:
    """One that outlives its program, as between micro-batches, would be whole on every device."""
    if parameter.grad is not None and (mark := spmd.mark_of(parameter)):
        spmd.mark(parameter.grad, mark)


def _mark_inputs(_model: nn.Module, args: Any, kwargs: Any) -> None:
    outside_dynamo(_mark_batch)((args, kwargs))


def _mark_batch(batch: Any) -> None:
    inputs = _batched(batch)
    for each in inputs:
        if len(each) == len(inputs[0]) and spmd.mark_of(each) is None:
            spmd.mark(each, _among_all(each.ndim, 0))


def _mark_block(_block: nn.Module, _args: Any, output: Any) -> None:
    outside_dynamo(mark_output)(output, _among_all)

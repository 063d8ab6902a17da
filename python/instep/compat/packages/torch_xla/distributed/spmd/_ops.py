"""Marks as PyTorch's ops, which autograd and torch.compile can follow."""

import ast
import functools
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from instep._runtime import spmd
from instep._runtime.spmd import Sharding

from ._mesh import Mesh, PartitionSpec, sharding_for
from .xla_sharded_tensor import unwrap_sharded_tensor

Tree = TypeVar("Tree")


@functools.cache
def _sharding_in(mesh: str, spec: str) -> Sharding:
    return Mesh(**ast.literal_eval(mesh)).get_op_sharding(ast.literal_eval(spec))


def _marked_copy(t: Tensor, mesh: str, partition_spec: str) -> Tensor:
    spmd.mark(
        copy := t.clone(memory_format=torch.contiguous_format), _sharding_in(mesh, partition_spec)
    )
    return copy


def _mark_and_copy(
    input: Tensor,
    device_ids: list[int],
    mesh_shape: list[int],
    axis_names: str,
    partition_spec: str,
) -> Tensor:
    mesh = Mesh(device_ids, mesh_shape, ast.literal_eval(axis_names))
    spmd.mark(input, sharding_for(input, mesh, ast.literal_eval(partition_spec)))
    return _marked_copy(input, str(mesh), partition_spec)


_library = torch.library.Library("xla", "FRAGMENT")
for _schema, _kernel in {
    "aot_mark_sharding(Tensor t, str mesh, str partition_spec)": _marked_copy,
    "dynamo_mark_sharding(Tensor input, int[] device_ids, int[] mesh_shape, str axis_names, "
    "str partition_spec)": _mark_and_copy,
}.items():
    _name = _library.define(f"{_schema} -> Tensor")
    _library.impl(_name, _kernel, "XLA")
    _library.impl(_name, lambda t, *_: t.new_empty(t.shape), "Meta")


def _keep_spec(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.mesh, ctx.spec = inputs[1:]


torch.library.register_autograd(
    "xla::aot_mark_sharding",
    lambda ctx, grad: (torch.ops.xla.aot_mark_sharding(grad, ctx.mesh, ctx.spec), None, None),
    setup_context=_keep_spec,
    lib=_library,
)
torch.library.register_autograd(
    "xla::dynamo_mark_sharding", lambda _, grad: (grad, None, None, None, None), lib=_library
)


def mark_sharding_with_gradients(t: Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> Tensor:
    """Returns a marked copy, whose gradient is marked in the same way."""
    plain = unwrap_sharded_tensor(t)
    axes = sharding_for(plain, mesh, partition_spec).axes
    marked: Tensor = torch.ops.xla.aot_mark_sharding(plain, mesh._text, str(axes))
    return marked


class MarkShardingFunction:
    apply = staticmethod(mark_sharding_with_gradients)


def shard_as(a: Tree, b: Tree) -> tuple[Tree, Tree]:
    """Copies of two trees, in which XLA divides each pair of tensors alike."""
    (firsts, structure), (seconds, other) = tree_flatten(a), tree_flatten(b)
    shapes = [[None if x is None else list(x.shape) for x in each] for each in (firsts, seconds)]
    if structure != other or shapes[0] != shapes[1]:
        raise ValueError(
            "shard_as takes two trees of one structure, with tensors of the same shapes, not "
            f"{tree_unflatten(shapes[0], structure)} and {tree_unflatten(shapes[1], other)}."
        )
    return (
        tree_unflatten(map(_tied, firsts, seconds), structure),
        tree_unflatten(map(_tied, seconds, firsts), structure),
    )


def _tied(x: Tensor | None, other: Tensor | None) -> Tensor | None:
    """The partitioner divides an op's operands alike, and XLA then drops the unused one."""
    if x is None or other is None:
        return None
    return torch.stack([x, other.detach().to(x.dtype)])[0].clone()

"""Between partition specs and DTensor's placements, which are imported late since that is slow."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._mesh import PartitionSpec


def convert_to_xla_partition_spec(tensor: Tensor, placements: Sequence[Any]) -> PartitionSpec:
    axes: list[list[int]] = [[] for _ in tensor.shape]
    for axis, placement in enumerate(placements):
        if placement.is_replicate():
            continue
        if not placement.is_shard():
            raise NotImplementedError(
                f"In SPMD mode a tensor has its whole value, so it cannot be {placement!r}. Use "
                "Shard or Replicate."
            )
        if not -tensor.ndim <= placement.dim < tensor.ndim:
            raise IndexError(f"A tensor of shape {list(tensor.shape)} has no {placement!r}.")
        axes[placement.dim].append(axis)
    return tuple(tuple(each) if len(each) > 1 else each[0] if each else None for each in axes)


def spec_on(mesh_shape: Sequence[int], tensor: Tensor, placements: Sequence[Any]) -> PartitionSpec:
    if len(placements) != len(mesh_shape):
        raise ValueError(
            f"A mesh of shape {tuple(mesh_shape)} needs a placement for each axis, not "
            f"{placements}."
        )
    return convert_to_xla_partition_spec(tensor, placements)


def placements_of(mesh_shape: Sequence[int], axes: Sequence[Sequence[int]]) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate, Shard

    dims = {axis: dim for dim, group in enumerate(axes) for axis in group}
    return tuple(Shard(dims[x]) if x in dims else Replicate() for x in range(len(mesh_shape)))

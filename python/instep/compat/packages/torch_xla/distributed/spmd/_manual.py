"""Regions in which each device works on its own part, and their collectives."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from instep._runtime import spmd
from instep._runtime.spmd import Sharding

from ._mesh import Mesh, PartitionSpec, get_1d_mesh, or_global, sharding_for
from ._tiles import copies_of
from .xla_sharded_tensor import XLAShardedTensor, described, unwrap_sharded_tensor

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mul": torch.prod,
    "min": torch.amin,
    "max": torch.amax,
}

# That of the latest region. A collective is given only the numbers of devices.
_region_mesh: Mesh | None = None


def enable_manual_sharding(
    t: Tensor, partition_spec: PartitionSpec, *, mesh: Mesh | None = None
) -> XLAShardedTensor:
    """Returns a tensor that is, on each device, that device's part of `t`."""
    global _region_mesh
    mesh, whole = or_global(mesh), unwrap_sharded_tensor(t)
    parts = _to_parts(whole, sharding_for(whole, mesh, partition_spec))
    _region_mesh = mesh
    return described(parts, mesh, partition_spec)


def disable_manual_sharding(
    t: Tensor, partition_spec: PartitionSpec, full_shape: Sequence[int], *, mesh: Mesh | None = None
) -> XLAShardedTensor:
    """Joins the devices' parts. Along the axes that the spec leaves out, they must be equal."""
    mesh, parts = or_global(mesh), unwrap_sharded_tensor(t)
    sharding = sharding_for(parts, mesh, partition_spec)
    if len(full_shape) != parts.ndim or sharding.part_shape(full_shape) != parts.shape:
        raise ValueError(
            f"Parts of shape {list(parts.shape)} do not make up {list(full_shape)} under the "
            f"partition spec {partition_spec}, which cuts it into {list(sharding.tiles)}. Pass the "
            "shape of the whole result."
        )
    return described(_to_whole(parts, sharding, full_shape), mesh, partition_spec)


class _ToParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, sharding: Sharding) -> Tensor:
        ctx.sharding, ctx.shape = sharding, whole.shape
        return spmd.to_manual(whole, sharding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        """Each copy of a part has a gradient of its own."""
        mesh_shape, axes = ctx.sharding.mesh_shape, ctx.sharding.axes
        unused = tuple(x for x in range(len(mesh_shape)) if not any(x in each for each in axes))
        stacked = Sharding(mesh_shape, ctx.sharding.devices, (unused, *axes))
        shape = copies_of(ctx.sharding), *ctx.shape
        return _to_whole(grad.unsqueeze(0), stacked, shape).sum(0), None


class _ToWhole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, sharding: Sharding, shape: Sequence[int]) -> Tensor:
        ctx.sharding = sharding
        return spmd.from_manual(parts, sharding, shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        """The copies of a part share its gradient."""
        _check_region(ctx)
        return _to_parts(grad, ctx.sharding) / copies_of(ctx.sharding), None, None


_to_parts: Callable[..., Tensor] = _ToParts.apply
_to_whole: Callable[..., Tensor] = _ToWhole.apply


def _check_region(end: Any) -> None:
    """A weight that came in by another way would get a different gradient on each device."""
    nodes, seen = [end], {end}
    while nodes:
        node = nodes.pop()
        if hasattr(node, "variable"):
            raise RuntimeError(
                f"A manual region depends on a weight of shape {list(node.variable.shape)} that "
                "did not enter it, so its gradient cannot be summed over the devices. Pass each "
                "input through enable_manual_sharding, with a spec of Nones to keep it whole."
            )
        if getattr(node, "_forward_cls", None) is not _ToParts:
            earlier = {each for each, _ in node.next_functions if each is not None} - seen
            seen |= earlier
            nodes += earlier


def reduce_parts(
    reduce_type: str,
    parts: Tensor,
    scale: float,
    groups: Sequence[Sequence[int]],
    scatter_dim: int | None = None,
) -> Tensor:
    """Reduces within each group of devices. A member gets it all, or its share of `scatter_dim`."""
    if reduce_type not in _REDUCTIONS:
        raise ValueError(f"reduce_type must be one of {list(_REDUCTIONS)}, not {reduce_type!r}.")
    mesh = _region_mesh or get_1d_mesh()
    between, within = _axes_of(mesh, [tuple(map(int, group)) for group in groups])
    spec: list[tuple[int, ...]] = [()] * parts.ndim
    sharding = mesh.get_op_sharding((between, within, *spec))
    count, size, *_ = sharding.tiles
    if scatter_dim is not None:
        if parts.shape[scatter_dim] % size:
            raise ValueError(
                f"Dimension {scatter_dim} of shape {list(parts.shape)} does not divide among "
                f"{size} devices. Pad it to a multiple of {size}."
            )
        spec[scatter_dim] = within
    stacked = unwrap_sharded_tensor(parts)[None, None]
    stacked = _to_whole(stacked, sharding, (count, size, *parts.shape))
    reduced = _REDUCTIONS[reduce_type](stacked, 1)
    reduced = (reduced if scale == 1 else reduced * scale).to(parts.dtype)
    return _to_parts(reduced, mesh.get_op_sharding((between, *spec)))[0]


def _axes_of(mesh: Mesh, groups: list[tuple[int, ...]]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those along which the groups differ, and those along which a group's members do."""
    grid = mesh.get_logical_mesh()
    groups = groups or [tuple(grid.ravel().tolist())]
    for order in itertools.permutations(range(grid.ndim)):
        for cut in range(grid.ndim + 1):
            rows = grid.transpose(order).reshape(math.prod(grid.shape[x] for x in order[:cut]), -1)
            if sorted(map(tuple, rows.tolist())) == sorted(groups):
                return order[:cut], order[cut:]
    raise ValueError(
        f"The groups {groups} do not lie along axes of the manual region's mesh, {grid.tolist()}. "
        "Give enable_manual_sharding a mesh with an axis for them."
    )

"""Lets a checkpoint treat a DTensor as a shard of Instep's own."""

import sys
from typing import Any

from torch import Tensor

from instep._runtime.mesh import Group
from instep._sharding.layout import Layout, Piece
from instep._sharding.shard import as_shard, laid_out_like, local_of


def _is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def from_dtensor(value: Any) -> Any:
    """A shard with the same memory. Anything but a DTensor stays as it is."""
    if not _is_dtensor(value):
        return value
    mesh = value.device_mesh
    [chunk] = value.__create_chunk_list__()  # It refuses a sum that is still pending.
    piece = Piece(tuple(chunk.offsets), (0,) * value.dim(), tuple(chunk.sizes))
    groups = (
        Group(tuple(_ordinals(mesh, axis)), mesh.get_local_rank(axis))
        for axis, placement in enumerate(value.placements)
        if not placement.is_replicate()
    )
    layout = Layout(tuple(value.shape), (piece,) * all(piece.shape), tuple(groups))
    return as_shard(local_of(value._local_tensor), layout)


def _ordinals(mesh: Any, axis: int) -> Any:
    place = mesh.get_coordinate()
    return mesh.mesh[(*place[:axis], slice(None), *place[axis + 1 :])].tolist()


def of_same_kind(local: Tensor, like: Any) -> Tensor:
    """The shard or DTensor that holds `local` where `like` holds its own part."""
    if not _is_dtensor(like):
        return laid_out_like(local, like)
    return type(like).from_local(  # type: ignore[no-any-return]
        local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )

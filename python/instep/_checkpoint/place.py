"""Where a replica stands in its job, as far as the saved objects show."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from instep._checkpoint.objects import parameters_by_owner
from instep._runtime import job, spmd
from instep._runtime.mesh import BATCH_AXES, Group, group_along, mesh_of
from instep._sharding.layout import layout_of


@dataclass(frozen=True)
class Place:
    replicas: int
    ordinal: int
    # Tensor peers share one. Any other replica is taken to have data of its own.
    data_rank: int
    data_ranks: int
    # For each module and optimizer, a checksum of which shards it holds, or 0 for none.
    shards: dict[str, int]
    # The groups that split them, which is all that format 1 kept.
    groups: list[tuple[int, ...]]

    @staticmethod
    def here(objects: Mapping[str, Any]) -> "Place":
        owned = parameters_by_owner(objects)
        parameters = [parameter for some in owned.values() for parameter in some]
        layouts = filter(None, map(layout_of, parameters))
        groups = sorted({group.ordinals for layout in layouts for group in layout.split_over})
        peers = [group for parameter in parameters for group in _tensor_groups(parameter)]
        replicas, ordinal = job.world_size(), job.ordinal()
        size = max((group.size for group in peers), default=1)
        stride = next((g.ordinals[1] - g.ordinals[0] for g in peers if g.size == size > 1), 1)
        rank = ordinal // (size * stride) * stride + ordinal % stride
        shards = {name: _checksum(some) for name, some in owned.items()}
        for module in (each for each in objects.values() if isinstance(each, nn.Module)):
            # Context peers share their data too, and no shard shows that.
            if (mesh := mesh_of(module)) and mesh.axes.keys() - {"data", "tensor"}:
                batch = group_along(mesh, *BATCH_AXES)
                return Place(replicas, ordinal, batch.rank, batch.size, shards, groups)
        return Place(replicas, ordinal, rank, replicas // size, shards, groups)

    def is_as_saved(self, saved: "Place") -> bool:
        if (self.replicas, self.ordinal) != (saved.replicas, saved.ordinal):
            return False
        common = self.shards.keys() & saved.shards.keys()
        if not common:
            return self.groups == saved.groups
        is_cut_alike = all(self.shards[name] == saved.shards[name] for name in common)
        return is_cut_alike and self.data_ranks == saved.data_ranks


def saved_place(saved: Any, ordinal: int, count: int) -> Place:
    """`saved` is of the replica `ordinal` among `count` that a checkpoint has."""
    if isinstance(saved, dict):
        return Place(**saved)
    replicas, groups = saved  # Format 1.
    return Place(replicas, ordinal if count > 1 else job.ordinal(), ordinal, count, {}, groups)


def _tensor_groups(parameter: Tensor) -> list[Group]:
    layout = layout_of(parameter)
    return [group for group in layout.split_over if group not in layout.averaged] if layout else []


def _checksum(parameters: list[Tensor]) -> int:
    layouts = {repr(layout) for layout in map(layout_of, parameters) if layout}
    # Hosts in SPMD mode hold one model together, so what replicas had of their own is not theirs.
    return zlib.crc32(("".join(sorted(layouts)) + "spmd" * spmd.is_on()).encode())

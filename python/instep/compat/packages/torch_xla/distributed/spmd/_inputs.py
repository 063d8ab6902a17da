"""Sends a batch to the devices already divided."""

from dataclasses import dataclass

import torch
from torch import Tensor

from instep._runtime import job, spmd

from ._mesh import Mesh, PartitionSpec, sharding_for


@dataclass
class ShardingSpec:
    mesh: Mesh
    partition_spec: PartitionSpec
    # Whether each host loads only its own rows of the batch.
    minibatch: bool | None = False

    def __post_init__(self) -> None:
        self.mesh.get_op_sharding(self.partition_spec)  # A bad one raises at its own line.

    def can_apply(self, t: Tensor) -> bool:
        return t.ndim == len(self.partition_spec)

    def apply(self, t: Tensor) -> None:
        spmd.mark(t, sharding_for(t, self.mesh, self.partition_spec))

    def upload(self, t: Tensor, device: torch.device) -> Tensor:
        """A tensor of another rank is left unmarked, but must then be whole on every host."""
        if self.minibatch and t.ndim and t.device.type == "cpu":
            if self.can_apply(t):
                return _from_own_rows(t, device, self.mesh, self.partition_spec)
            if job.world_size() > 1:  # It has this host's rows too, as labels do.
                spec = (*self.partition_spec[:1], *[None] * (t.ndim - 1))
                return _from_own_rows(t, device, self.mesh, spec)
        moved = t.to(device)
        if self.can_apply(t):
            self.apply(moved)
        return moved


def _from_own_rows(rows: Tensor, device: torch.device, mesh: Mesh, spec: PartitionSpec) -> Tensor:
    hosts = job.world_size()
    whole = torch.empty(len(rows) * hosts, *rows.shape[1:], dtype=rows.dtype, device=device)
    sharding, devices = sharding_for(whole, mesh, spec), spmd.local_devices()
    own = sorted({sharding.tile_of(each)[0] for each in devices})
    if len(own) * hosts != sharding.tiles[0]:
        raise ValueError(
            f"With minibatch=True each of the {hosts} hosts has rows of its own, but {spec} gives "
            "some rows to several. Divide the first dimension over the axes that span the hosts."
        )
    if len(rows) % len(own):
        raise RuntimeError(
            f"With minibatch=True, a host's batch of {len(rows)} rows must divide into its "
            f"{len(own)} parts. Make it a multiple of {len(own)}, and drop a short last batch."
        )
    shares = rows.detach().tensor_split(len(own))
    parts = [rows.new_zeros(sharding.part_shape(whole.shape)) for _ in devices]
    for each, part in zip(devices, parts, strict=True):
        share = shares[own.index(sharding.tile_of(each)[0])]
        values = share[(slice(None), *sharding.slices_of(each, whole.shape)[1:])]
        part[tuple(map(slice, values.shape))] = values
    spmd.load_parts(whole, sharding, parts)
    return whole

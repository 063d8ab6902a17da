"""What one host has of a tensor that SPMD mode has divided, as a shard on the CPU."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from instep._runtime import job, spmd
from instep._runtime.mesh import Group
from instep._sharding.layout import Layout, Piece


@dataclass(frozen=True)
class HostShare:
    """Its local tensor has the distinct parts of this host's devices, along the first dimension."""

    sharding: spmd.Sharding
    whole_shape: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "HostShare | None":
        """None unless it is divided. It may end the step."""
        return _share(tensor, spmd.sharding_of(tensor)) if _may_be_divided(tensor) else None

    @staticmethod
    def by_mark(tensor: Tensor) -> "HostShare | None":
        return _share(tensor, spmd.mark_of(tensor)) if _may_be_divided(tensor) else None

    @cached_property
    def layout(self) -> Layout:
        rows, *rest = self._part_shape
        pieces = []
        for place, device in enumerate(self._holders.values()):
            slices = self.sharding.slices_of(device, self.whole_shape)
            start, shape = zip(*((x.start, x.stop - x.start) for x in slices), strict=True)
            if all(shape):
                pieces.append(Piece(start, (place * rows, *[0] * len(rest)), shape))
        hosts = Group(tuple(range(job.world_size())), job.ordinal())
        return Layout(self.whole_shape, tuple(pieces), (hosts,) if hosts.size > 1 else ())

    @property
    def local_shape(self) -> tuple[int, ...]:
        rows, *rest = self._part_shape
        return len(self._holders) * rows, *rest

    def download(self, tensor: Tensor) -> Tensor:
        """The local tensor. No other host takes part."""
        parts = dict(zip(spmd.local_devices(), spmd.local_parts(tensor.detach()), strict=True))
        return torch.cat([parts[device] for device in self._holders.values()])

    def upload(self, local: Tensor) -> Tensor:
        """A new tensor of the whole shape, which has the sharding as its mark."""
        parts = dict(zip(self._holders, local.split(self._part_shape[0]), strict=True))
        whole = torch.empty(self.whole_shape, dtype=local.dtype, device=job.device())
        tiles = map(self.sharding.tile_of, spmd.local_devices())
        spmd.load_parts(whole, self.sharding, [parts[tile] for tile in tiles])
        return whole

    @property
    def _part_shape(self) -> tuple[int, ...]:
        return self.sharding.part_shape(self.whole_shape)

    @cached_property
    def _holders(self) -> dict[tuple[int, ...], int]:
        """For each tile that this host has, a device that holds it."""
        return {self.sharding.tile_of(device): device for device in spmd.local_devices()}


def _may_be_divided(tensor: Tensor) -> bool:
    return spmd.is_on() and tensor.device.type == "xla" and tensor.numel() > 0


def _share(tensor: Tensor, sharding: spmd.Sharding | None) -> HostShare | None:
    is_divided = sharding is not None and math.prod(sharding.tiles) > 1
    return HostShare(sharding, tuple(tensor.shape)) if sharding and is_divided else None

"""SPMD mode: one process drives all of its host's devices, and tensors have their whole shapes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from instep._base.native import core
from instep._runtime import job


@dataclass(frozen=True)
class Sharding:
    """How a tensor is divided among the job's devices. Copies lie along the unused mesh axes."""

    mesh_shape: tuple[int, ...]
    # Each device's number, in the mesh's row-major order.
    devices: tuple[int, ...]
    # For each dimension of the tensor, the mesh axes that divide it, the slowest first.
    axes: tuple[tuple[int, ...], ...]

    @staticmethod
    def whole(rank: int) -> "Sharding":
        count = device_count()
        return Sharding((count,), tuple(range(count)), ((),) * rank)

    @property
    def tiles(self) -> tuple[int, ...]:
        """Into how many parts each dimension is cut."""
        return tuple(math.prod(self.mesh_shape[axis] for axis in each) for each in self.axes)

    def part_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """With its padding, which makes the parts of an uneven size alike."""
        return tuple(-(-size // count) for size, count in zip(shape, self.tiles, strict=True))

    def tile_of(self, device: int) -> tuple[int, ...]:
        """Which of the parts a device has, along each dimension."""
        place = np.unravel_index(self.devices.index(device), self.mesh_shape)
        tile = []
        for each in self.axes:
            index = 0
            for axis in each:
                index = index * self.mesh_shape[axis] + int(place[axis])
            tile.append(index)
        return tuple(tile)

    def slices_of(self, device: int, shape: Sequence[int]) -> tuple[slice, ...]:
        """Where a device's part lies in the whole, without its padding."""
        parts = zip(self.tile_of(device), self.part_shape(shape), shape, strict=True)
        return tuple(slice(min(i * step, end), min((i + 1) * step, end)) for i, step, end in parts)


@functools.lru_cache(maxsize=1024)
def _native(sharding: Sharding) -> core.Sharding:
    return core.Sharding(sharding.mesh_shape, sharding.devices, sharding.axes)


def is_on() -> bool:
    return job.spmd_devices() > 0


def device_count() -> int:
    """Those of all hosts. Zero unless the mode is on."""
    return job.spmd_devices() * job.world_size()


def local_devices() -> list[int]:
    """The numbers of this host's devices."""
    count = job.spmd_devices()
    return list(range(job.ordinal() * count, (job.ordinal() + 1) * count))


def mark(tensor: Tensor, sharding: Sharding) -> None:
    """Divides a tensor in this way, now and after every write to it. Autograd sees nothing."""
    core.mark_sharding(tensor, _native(sharding))


def clear(tensor: Tensor) -> None:
    """Forgets a mark, and gives every device the whole tensor."""
    core.clear_sharding(tensor)


def mark_of(tensor: Tensor) -> Sharding | None:
    """The mark that it has. The mesh may come back with more axes, which divide it alike."""
    return _from_native(core.sharding_mark(tensor))


def sharding_of(tensor: Tensor) -> Sharding | None:
    """Its mark, or what the partitioner chose for it. None until either has divided it.

    It ends the step if the tensor is unmarked and yet to be computed.
    """
    return _from_native(core.sharding_of(tensor))


def local_parts(tensor: Tensor) -> list[Tensor]:
    """For each of `local_devices`, a copy of its part on the CPU, padded with zeros."""
    return core.local_parts(tensor)


def load_parts(tensor: Tensor, sharding: Sharding, parts: Sequence[Tensor]) -> None:
    """Overwrites a contiguous tensor with what `local_parts` would give, and marks it so."""
    core.load_parts(tensor, _native(sharding), list(parts))


def to_manual(tensor: Tensor, sharding: Sharding) -> Tensor:
    """A tensor that is, on each device, that device's part. Ops on it run on each apart."""
    return core.to_manual(tensor, _native(sharding))


def from_manual(parts: Tensor, sharding: Sharding, shape: Sequence[int]) -> Tensor:
    return core.from_manual(parts, _native(sharding), list(shape))


def _from_native(found: core.Sharding | None) -> Sharding | None:
    if found is None:
        return None
    return Sharding(tuple(found.mesh_shape), tuple(found.devices), tuple(map(tuple, found.axes)))

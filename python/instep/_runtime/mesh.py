"""Replicas arranged along named axes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from instep._runtime import job, spmd

# Replicas that differ along these get different batches.
BATCH_AXES = "data", "expert"
# Each module of a parallel model holds its mesh's axes under this name. It is plain data, so a
# pickle of the model needs no Instep, and all modules hold one object, so copies know each other.
MARK = "_instep_axes"


@dataclass(frozen=True)
class Group:
    """Some replicas, by their ordinals in the order of their ranks."""

    ordinals: tuple[int, ...]
    rank: int

    @property
    def size(self) -> int:
        return len(self.ordinals)


class Mesh:
    """All the job's replicas as a grid, such as `Mesh(data=2, tensor=2)`.

    The last axis varies fastest. `mesh["data"]` is the group of replicas that differ from this one
    along that axis alone, and `mesh["data", "expert"]` those that differ along either.
    """

    def __init__(self, **axes: int) -> None:
        for name, size in axes.items():
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"Mesh: {name} must be a positive integer, not {size!r}.")
        self.axes = dict(axes)
        places, replicas = math.prod(axes.values()), job.world_size()
        if places != replicas and spmd.is_on():
            raise ValueError(
                f"{self} arranges replicas, and in SPMD mode one process drives all of a host's "
                "devices. Use the Mesh of torch_xla.distributed.spmd, or leave the mode off."
            )
        if places != replicas:
            raise ValueError(
                f"{self} has {places} places, but the job has {replicas} "
                f"replica{'s' * (replicas != 1)}. Start it with `instep run --replicas {places}`, "
                "or size the mesh with instep.world_size()."
            )

    @classmethod
    def from_device_mesh(cls, mesh: DeviceMesh, names: Sequence[str] | None = None) -> Self:
        """`names` replace the mesh's own, as ("data", "tensor") may replace ("dp", "tp")."""
        names = names or mesh.mesh_dim_names or ("data",)
        if len(set(names)) != mesh.ndim or len(names) != mesh.ndim:
            raise ValueError(
                f"Mesh.from_device_mesh: {mesh} needs a name of its own for each dimension, not "
                f'{names}. Pass them, as in names=("data", "tensor").'
            )
        if mesh.mesh.flatten().tolist() != list(range(job.world_size())):
            raise ValueError(
                f"Mesh.from_device_mesh: a Mesh holds all {job.world_size()} replicas in order, "
                f"not {mesh.mesh.tolist()}. Pass what init_device_mesh returned, unsliced."
            )
        return cls(**dict(zip(names, mesh.shape, strict=True)))

    def to_device_mesh(self) -> DeviceMesh:
        """The same grid, for DTensor and `fully_shard`. Every replica must call it."""
        return init_device_mesh("xla", tuple(self.axes.values()), mesh_dim_names=tuple(self.axes))

    def __getitem__(self, axes: str | tuple[str, ...]) -> Group:
        groups = self.groups_along(*axes) if isinstance(axes, tuple) else self.groups_along(axes)
        own = next(group for group in groups if job.ordinal() in group)
        return Group(tuple(own), own.index(job.ordinal()))

    def groups_along(self, *axes: str) -> list[list[int]]:
        """Every replica's group, as ordinals."""
        for axis in axes:
            if axis not in self.axes:
                raise KeyError(f"{self} has no axis {axis!r}.")
        groups: dict[tuple[int, ...], list[int]] = {}
        for ordinal, place in enumerate(itertools.product(*map(range, self.axes.values()))):
            others = (at for name, at in zip(self.axes, place, strict=True) if name not in axes)
            groups.setdefault(tuple(others), []).append(ordinal)
        return list(groups.values())

    def __repr__(self) -> str:
        return f"Mesh({', '.join(f'{name}={size}' for name, size in self.axes.items())})"


def sizes_that_divide(count: int, most: int | None = None) -> str:
    """The sizes of an axis that would do, for a message."""
    return ", ".join(str(size) for size in range(1, (most or count) + 1) if count % size == 0)


def everyone() -> Group:
    return Group(tuple(range(job.world_size())), job.ordinal())


def group_along(mesh: Mesh, *axes: str) -> Group:
    """An axis that a mesh lacks has size 1."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f"Expected an instep.Mesh, such as Mesh(data=2), not {mesh!r}.")
    return mesh[tuple(axis for axis in axes if axis in mesh.axes)]


def mesh_of(module: Any) -> Mesh | None:
    """None if it was never parallel, or has left its job."""
    mark = vars(module).get(MARK)
    return Mesh(**mark) if mark and math.prod(mark.values()) == job.world_size() else None

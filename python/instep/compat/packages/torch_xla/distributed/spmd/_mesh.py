"""Grids of devices, and the partition specs that name their axes."""

import ast
import math
import numbers
import operator
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from instep._runtime.spmd import Sharding

from ... import runtime

# For each dimension of a tensor: the mesh's axis or axes that divide it, or None.
PartitionSpec = tuple[tuple[int | str, ...] | int | str | None, ...]

_global_mesh: "Mesh | None" = None


class Mesh:
    """All the job's devices, which fill `mesh_shape` in row-major order."""

    def __init__(
        self,
        device_ids: Iterable[int],
        mesh_shape: Sequence[int],
        axis_names: Sequence[str] | None = None,
    ) -> None:
        self.device_ids = np.array(device_ids).ravel()
        self.mesh_shape = _sizes("mesh_shape", mesh_shape)
        self.axis_names = None if axis_names is None else _names(axis_names, self.mesh_shape)
        _check_devices(self.device_ids.tolist(), self.mesh_shape)
        self._shardings: dict[Any, Sharding] = {}
        arguments = {"device_ids": self.device_ids.tolist(), "mesh_shape": self.mesh_shape}
        self._text = str(arguments | {"axis_names": self.axis_names})

    def size(self) -> int:
        return math.prod(self.mesh_shape)

    def shape(self) -> "OrderedDict[str | int, int]":
        names = self.axis_names or range(len(self.mesh_shape))
        return OrderedDict(zip(names, self.mesh_shape, strict=True))

    def get_logical_mesh(self) -> np.ndarray:
        return self.device_ids.reshape(self.mesh_shape)

    def get_axis_name_idx(self, name: str) -> int | None:
        names = self.axis_names or ()
        return names.index(name) if name in names else None

    def get_op_sharding(self, partition_spec: PartitionSpec) -> Sharding:
        """Each spec is read once, since a model may mark its activations in every step."""
        key = _hashable(partition_spec)
        if key not in self._shardings:
            devices = tuple(self.device_ids.tolist())
            self._shardings[key] = Sharding(self.mesh_shape, devices, self._axes_of(key))
        return self._shardings[key]

    def _axes_of(self, spec: PartitionSpec) -> tuple[tuple[int, ...], ...]:
        groups = [() if x is None else x if isinstance(x, tuple) else (x,) for x in spec]
        axes = tuple(tuple(self._axis(each, spec) for each in group) for group in groups)
        used = [axis for group in axes for axis in group]
        if len(set(used)) < len(used):
            raise ValueError(
                f"The partition spec {spec} uses an axis of the mesh twice. An axis can divide "
                "only one dimension, so give the other None."
            )
        return axes

    def _axis(self, given: Any, spec: PartitionSpec) -> int:
        index = self.get_axis_name_idx(given) if isinstance(given, str) else given
        if isinstance(index, numbers.Integral) and 0 <= int(index) < len(self.mesh_shape):
            return int(index)
        raise ValueError(
            f"The partition spec {spec} holds {given!r}, which is no axis of the mesh. Give each "
            f"dimension None, one of {list(self.shape())}, or a flat tuple of those axes."
        )

    def __str__(self) -> str:
        return self._text

    @classmethod
    def from_str(cls, mesh_str: str) -> "Mesh | None":
        """The inverse of `str`. None for any other text."""
        try:
            return Mesh(**ast.literal_eval(mesh_str.removeprefix("Mesh")))
        except (SyntaxError, TypeError, ValueError):
            return None


class HybridMesh(Mesh):
    """A grid of slices, each a grid of devices with consecutive numbers.

    Along each axis, the neighbours within a slice come together.
    """

    def __init__(
        self,
        *,
        ici_mesh_shape: Sequence[int],
        dcn_mesh_shape: Sequence[int] | None = None,
        axis_names: Sequence[str] | None = None,
    ) -> None:
        inner = self.ici_mesh_shape = _sizes("ici_mesh_shape", ici_mesh_shape)
        outer = self.dcn_mesh_shape = _sizes("dcn_mesh_shape", dcn_mesh_shape or [1] * len(inner))
        if len(inner) != len(outer):
            raise ValueError(
                f"ici_mesh_shape {inner} and dcn_mesh_shape {outer} must have the same number of "
                "axes. Fill the shorter with ones."
            )
        grid = np.arange(math.prod(outer + inner)).reshape(outer + inner)
        paired = [each for axis in range(len(inner)) for each in (axis, len(inner) + axis)]
        shape = list(map(operator.mul, outer, inner))
        super().__init__(grid.transpose(paired).ravel().tolist(), shape, axis_names)


def get_1d_mesh(axis_name: str | None = None) -> Mesh:
    count = runtime.global_runtime_device_count()
    return Mesh(range(count), (count,), None if axis_name is None else (axis_name,))


def set_global_mesh(mesh: Mesh | None) -> None:
    global _global_mesh
    _global_mesh = mesh


def get_global_mesh() -> Mesh | None:
    return _global_mesh


def or_global(mesh: Mesh | None) -> Mesh:
    if (found := mesh or _global_mesh) is None:
        raise ValueError("There is no mesh. Pass mesh=, or call set_global_mesh first.")
    return found


def check_mode() -> None:
    if not runtime.is_spmd():
        raise RuntimeError(
            "Tensors are sharded only in SPMD mode. Call torch_xla.runtime.use_spmd() before the "
            "first use of the device."
        )


def sharding_for(tensor: Tensor, mesh: Mesh, spec: PartitionSpec) -> Sharding:
    """Raises unless `tensor` can be marked so."""
    check_mode()
    if not isinstance(mesh, Mesh):
        raise TypeError(f"Expected a torch_xla.distributed.spmd.Mesh, not {mesh!r:.80}.")
    if not isinstance(tensor, Tensor):
        raise TypeError(f"Only a tensor can be sharded, not a {type(tensor).__name__}.")
    if tensor.device.type != "xla":
        raise ValueError(
            f'A tensor on {tensor.device} cannot be sharded. Move it with .to("xla") first.'
        )
    sharding = mesh.get_op_sharding(spec)
    if len(sharding.axes) != tensor.ndim:
        raise ValueError(
            f"The partition spec {spec} is for {len(sharding.axes)} dimensions, but the tensor has "
            f"shape {list(tensor.shape)}. Give one entry for each, with None to leave it whole."
        )
    return sharding


def _hashable(spec: Any) -> tuple[Any, ...]:
    if isinstance(spec, str) or not isinstance(spec, Iterable):
        raise TypeError(
            f"A partition spec is a tuple with an entry for each dimension, such as ({spec!r},) "
            f"or ({spec!r}, None), not {spec!r}."
        )
    return tuple(_hashable(x) if isinstance(x, list | tuple) else x for x in spec)


def _sizes(name: str, shape: Any) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Iterable) else ()
    if not sizes or not all(isinstance(x, numbers.Integral) and int(x) > 0 for x in sizes):
        raise ValueError(f"{name} must be a tuple of positive integers, not {shape!r}.")
    return tuple(map(int, sizes))


def _names(names: Sequence[str], shape: tuple[int, ...]) -> tuple[str, ...]:
    given = (names,) if isinstance(names, str) else tuple(names)
    if not len(given) == len(set(given)) == len(shape):
        raise ValueError(
            f"A mesh of shape {shape} needs a name of its own for each axis, not {given}."
        )
    return given


def _check_devices(ids: list[Any], shape: tuple[int, ...]) -> None:
    count = runtime.global_runtime_device_count()
    if math.prod(shape) != count:
        raise ValueError(
            f"A mesh of shape {shape} has {math.prod(shape)} places, but the job has {count} "
            f"device{'s' * (count != 1)}. Size it with global_runtime_device_count(), or start the "
            f"script with `instep run --replicas {math.prod(shape)}`."
        )
    if any(type(each) is not int for each in ids) or sorted(ids) != list(range(count)):
        raise ValueError(
            f"A mesh holds each of the job's {count} devices once, not {ids}. Pass range({count}), "
            "in any order."
        )

"""What `mark_sharding` returns, and copies of its parts on the host."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import get_default_nowrap_functions
from torch.utils._pytree import tree_map_only

from instep._parallel.calls import outside_dynamo
from instep._parallel.data.marked_state import mark_gradients_of
from instep._runtime import spmd
from instep._runtime.spmd import Sharding

from ... import runtime
from ._mesh import Mesh, PartitionSpec, sharding_for
from ._placements import placements_of, spec_on
from ._tiles import ShardingType, holders_of, text_of, type_of


@dataclass
class XLAShard:
    # On the CPU, and padded with zeros.
    data: Tensor
    # Where it lies in the whole. The ellipsis if it is the whole.
    indices: EllipsisType | list[slice]
    shard_device: str
    # Which of this part's copies it is.
    replica_id: int

    @property
    def unpadded_data(self) -> Tensor:
        if isinstance(self.indices, EllipsisType):
            return self.data
        return self.data[tuple(slice(each.stop - each.start) for each in self.indices)]

    @unpadded_data.setter
    def unpadded_data(self, t: Tensor) -> None:
        self.unpadded_data[...] = t


class XLAShardedTensor(Tensor):
    """A view of a whole tensor, which also tells how that is divided. Gradients pass through it.

    With `requires_grad`, it is a new leaf. Results on the device have this class too.
    """

    mesh_shape: tuple[int, ...] | None = None
    partition_spec: PartitionSpec | None = None
    _mesh: Mesh | None = None
    _viewed: Tensor | None = None

    def __new__(
        cls,
        elem: Tensor,
        mesh_shape: tuple[int, ...] | None = None,
        partition_spec: PartitionSpec | None = None,
        requires_grad: bool = False,
    ) -> "XLAShardedTensor":
        plain = unwrap_sharded_tensor(elem)
        if requires_grad:
            view = Tensor._make_subclass(cls, plain.detach(), True)
        else:
            # A view that is made under no_grad would later keep gradients from a weight.
            with torch.enable_grad():
                view = plain.as_subclass(cls)
            view._viewed = plain
        view.mesh_shape, view.partition_spec = mesh_shape, partition_spec
        return view

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Tensor's own takes no arguments."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            if func in get_default_nowrap_functions():
                return result
            return tree_map_only(Tensor, _as_sharded, result)

    @property
    def global_tensor(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            # The view may since have become a leaf, or changed its shape in place.
            viewed = self._viewed
            is_alike = viewed is not None and _form_of(viewed) == _form_of(self)
            return viewed if is_alike else self.as_subclass(Tensor)  # type: ignore[return-value]

    @property
    def sharding_spec(self) -> str:
        return text_of(spmd.sharding_of(self.global_tensor))

    @property
    def sharding_type(self) -> ShardingType:
        return type_of(self._sharding())

    @property
    def local_shards(self) -> list[XLAShard]:
        parts, sharding = spmd.local_parts(self.global_tensor), self._sharding()
        holders, is_whole = holders_of(sharding), type_of(sharding) is ShardingType.REPLICATED
        shards = []
        for device, part in zip(spmd.local_devices(), parts, strict=True):
            place = [slice(x.start, x.stop, 1) for x in sharding.slices_of(device, self.shape)]
            replica = holders[sharding.tile_of(device)].index(device)
            shards.append(XLAShard(part, ... if is_whole else place, _name_of(device), replica))
        return shards

    def load_local_shards_(self, shards: Sequence[XLAShard]) -> None:
        sharding, names = self._sharding(), list(map(_name_of, spmd.local_devices()))
        if sorted(given := [shard.shard_device for shard in shards]) != sorted(names):
            raise RuntimeError(
                f"load_local_shards_ takes one shard for each of {names}, not for {given}. Pass "
                "all that local_shards gave."
            )
        parts = [shards[given.index(name)].data for name in names]
        _check_parts(parts, sharding, self)
        spmd.load_parts(self.global_tensor, sharding, parts)

    @property
    def placements(self) -> tuple[Any, ...]:
        if self._mesh is None or self.partition_spec is None:
            raise ValueError(
                "Only what mark_sharding and distribute_tensor return has placements. For the "
                "result of an op, read sharding_spec."
            )
        sharding = self._mesh.get_op_sharding(self.partition_spec)
        return placements_of(sharding.mesh_shape, sharding.axes)

    def redistribute(
        self, device_mesh: Mesh, placements: Sequence[Any], *, async_op: bool = False
    ) -> "XLAShardedTensor":
        """Returns a copy that is divided so."""
        spec = spec_on(device_mesh.mesh_shape, self, placements)
        return mark_sharding(self.global_tensor.clone(), device_mesh, spec)

    def _sharding(self) -> Sharding:
        return spmd.sharding_of(self.global_tensor) or Sharding.whole(self.ndim)

    def __format__(self, format_spec: str) -> str:
        """PyTorch formats a loss as a number only if it is a plain tensor."""
        return format(self.global_tensor, format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file holds the plain tensor, so that it loads anywhere."""
        return (
            self.global_tensor.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "XLAShardedTensor":
        plain = copy.deepcopy(self.global_tensor.detach(), memo)
        copied = XLAShardedTensor(plain, requires_grad=self.requires_grad)
        vars(copied).update({name: x for name, x in vars(self).items() if name != "_viewed"})
        return copied


def mark_sharding(t: Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> XLAShardedTensor:
    """Divides `t` among the devices, in place, until it is marked again or cleared."""
    marked: XLAShardedTensor = outside_dynamo(_mark)(t, mesh, partition_spec)
    return marked


def _mark(t: Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> XLAShardedTensor:
    plain = unwrap_sharded_tensor(t)
    spmd.mark(plain, sharding_for(plain, mesh, partition_spec))
    mark_gradients_of(plain)
    return described(plain, mesh, partition_spec)


def clear_sharding(t: Tensor) -> Tensor:
    spmd.clear(plain := unwrap_sharded_tensor(t))
    return plain


def described(
    t: Tensor, mesh: Mesh, spec: PartitionSpec, requires_grad: bool = False
) -> XLAShardedTensor:
    view = XLAShardedTensor(t, mesh.mesh_shape, spec, requires_grad)
    view._mesh = mesh
    return view


def wrap_as_sharded_tensor(
    t: Tensor,
    mesh_shape: tuple[int, ...] | None = None,
    partition_spec: PartitionSpec | None = None,
) -> XLAShardedTensor:
    if not isinstance(t, XLAShardedTensor):
        return XLAShardedTensor(t, mesh_shape, partition_spec)
    t.mesh_shape, t.partition_spec = mesh_shape or t.mesh_shape, partition_spec or t.partition_spec
    return t


def unwrap_sharded_tensor(t: Tensor) -> Tensor:
    return t.global_tensor if isinstance(t, XLAShardedTensor) else t


def wrap_if_sharded(x: Any) -> Any:
    is_on_device = isinstance(x, Tensor) and x.device.type == "xla" and runtime.is_spmd()
    return wrap_as_sharded_tensor(x) if is_on_device and spmd.sharding_of(x) else x


def _as_sharded(result: Tensor) -> Tensor:
    is_plain = type(result) is Tensor and result.device.type == "xla"
    return result.as_subclass(XLAShardedTensor) if is_plain else result


def _form_of(x: Tensor) -> Any:
    return x.requires_grad, x.shape, x.stride(), x.untyped_storage()._cdata


def _name_of(device: int) -> str:
    return f"{runtime.device_type()}:{device}"


def _check_parts(parts: list[Tensor], sharding: Sharding, whole: Tensor) -> None:
    shape, by_tile = sharding.part_shape(whole.shape), {}  # type: ignore[var-annotated]
    for device, part in zip(spmd.local_devices(), parts, strict=True):
        if (part.shape, part.dtype) != (shape, whole.dtype):
            raise RuntimeError(
                f"load_local_shards_: a shard of this tensor is {whole.dtype} of shape "
                f"{list(shape)}, padding included, not {part.dtype} of {list(part.shape)}."
            )
        first = by_tile.setdefault(sharding.tile_of(device), part)
        if first is not part and not ((first == part) | (first.isnan() & part.isnan())).all():
            raise RuntimeError(
                f"load_local_shards_: {_name_of(device)} holds a copy of another device's part, "
                "and their shards differ. Change all the shards with the same indices alike."
            )

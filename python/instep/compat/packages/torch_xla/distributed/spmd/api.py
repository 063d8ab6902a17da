"""What `distribute_tensor` and `distribute_module` of PyTorch call in SPMD mode."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ... import runtime
from ._mesh import Mesh
from ._placements import convert_to_xla_partition_spec, spec_on
from .xla_sharded_tensor import XLAShardedTensor, described, mark_sharding

__all__ = [
    "auto_policy",
    "convert_to_xla_mesh",
    "convert_to_xla_partition_spec",
    "xla_distribute_module",
    "xla_distribute_tensor",
]


def auto_policy(mod_name: str, mod: nn.Module, mesh: DeviceMesh) -> None:
    runtime.use_spmd(auto=True)


def convert_to_xla_mesh(dt_mesh: DeviceMesh) -> Mesh:
    return Mesh(dt_mesh.mesh.flatten().tolist(), dt_mesh.shape, dt_mesh.mesh_dim_names)


def xla_distribute_tensor(
    tensor: Tensor, device_mesh: DeviceMesh, placements: Sequence[Any] | None = None
) -> XLAShardedTensor:
    """Marks a tensor that is on the device. As a DTensor is, the result is a new leaf."""
    mesh = convert_to_xla_mesh(device_mesh)
    spec = (
        (None,) * tensor.ndim
        if placements is None
        else spec_on(mesh.mesh_shape, tensor, placements)
    )
    marked = mark_sharding(tensor.to("xla"), mesh, spec)
    return described(marked, mesh, spec, tensor.requires_grad)


def xla_distribute_module(
    module: nn.Module,
    device_mesh: DeviceMesh | None = None,
    partition_fn: Callable[..., None] | None = None,
    input_fn: Callable[..., Any] | None = None,
    output_fn: Callable[..., Any] | None = None,
) -> nn.Module:
    module.to("xla")  # Or `partition_fn` would mark copies of the weights.
    if partition_fn:
        for name, each in module.named_modules():
            partition_fn(name, each, device_mesh)
    if input_fn:
        module.register_forward_pre_hook(_as_hook(input_fn, device_mesh))
    if output_fn:
        module.register_forward_hook(_as_hook(output_fn, device_mesh))
    return module


def _as_hook(function: Callable[..., Any], mesh: DeviceMesh | None) -> Callable[..., Any]:
    """An older function does not take the module."""
    start = int(len(inspect.signature(function).parameters) == 2)
    return lambda module, *values: function(*(module, values[-1], mesh)[start:])

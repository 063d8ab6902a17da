"""Moves the tensors of nested data between the device and the CPU."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from instep._base.native import core
from instep._base.trees import map_leaves, move
from instep._runtime import job
from instep._sharding.shard import Shard

from ..distributed.spmd import ShardingSpec


def is_xla_tensor(tensor: Tensor) -> bool:
    return tensor.device.type == "xla"


def _maybe_convert_to_cpu(data: Any, convert: bool = True) -> Any:
    if core.is_started():
        job.sync()  # On every replica, so that all cut their steps alike.
    copies: dict[Any, Tensor] = {}

    def to_cpu(tensor: Tensor) -> Tensor:
        # A shard is gathered, for which the replicas that keep nothing are needed too.
        if not is_xla_tensor(tensor) or not (convert or isinstance(tensor, Shard)):
            return tensor
        # Tied weights stay tied, and so are saved once.
        place = tensor.untyped_storage()._cdata, tensor.storage_offset()
        key = (*place, tensor.shape, tensor.stride(), tensor.dtype)
        if key not in copies:
            whole = tensor.detach().cpu()
            copies[key] = whole if convert else tensor
        return copies[key]

    return map_leaves(data, Tensor, to_cpu)


def send_cpu_data_to_device(datas: Any, device: Any, input_sharding: Any = None) -> Any:
    """A bare tensor comes back in a list."""
    return upload(
        [datas] if isinstance(datas, Tensor) else datas, torch.device(device), input_sharding
    )


def upload(batch: Any, device: torch.device, specs: Any) -> Any:
    """`specs` is None, one ShardingSpec for all tensors, or a dict with one for each key."""
    if specs is None:
        return move(batch, device)
    if isinstance(specs, ShardingSpec):
        return map_leaves(batch, Tensor, lambda tensor: specs.upload(tensor, device))
    if not isinstance(specs, Mapping):
        raise TypeError(
            f"input_sharding takes a ShardingSpec or a dict of them, not {specs!r:.80}."
        )
    if not isinstance(batch, Mapping):
        raise ValueError(
            f"input_sharding has a spec for each key, but the batch is a {type(batch).__name__}. "
            "Pass one ShardingSpec, which applies to every tensor of its rank."
        )
    if missing := [key for key in batch if key not in specs]:
        raise KeyError(f"input_sharding has no entry for {missing}. Give each a spec, or None.")
    return {key: upload(value, device, specs[key]) for key, value in batch.items()}

"""Moves the tensors of nested data between the device and the CPU."""

from typing import Any

import torch
from torch import Tensor

from instep._base.native import core
from instep._base.trees import map_leaves, move
from instep._runtime import job
from instep._sharding.shard import Shard

from .. import _missing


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
    if input_sharding is not None:
        raise _missing.refusal("input_sharding", _missing.NO_SPMD)
    return move([datas] if isinstance(datas, Tensor) else datas, torch.device(device))

"""A state's tensors on the CPU, where a divided one is a shard, which PyTorch's planners know."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful

from instep._base.trees import leaves_of
from instep._sharding.dtensor import from_dtensor
from instep._sharding.host_share import HostShare
from instep._sharding.shard import as_shard, laid_out_like, local_of


def unwrapped(value: Any) -> Any:
    """An XLAShardedTensor's own tensor."""
    return getattr(value, "global_tensor", value) if isinstance(value, Tensor) else value


def host_copy(tensor: Tensor) -> Tensor:
    """Of what this host has."""
    tensor = from_dtensor(unwrapped(tensor))
    if share := HostShare.of(tensor):
        return as_shard(share.download(tensor), share.layout)
    return laid_out_like(local_of(tensor).to("cpu", copy=True), tensor)


def snapshot(state: dict[str, Any]) -> dict[str, Any]:
    """A copy that training cannot change, and that needs no device."""
    state = {k: v.state_dict() if isinstance(v, Stateful) else v for k, v in state.items()}
    tensors = {id(x): x for x in leaves_of(state) if isinstance(x, Tensor)}
    return copy.deepcopy(state, {key: host_copy(x) for key, x in tensors.items()})


class Arrival:
    """A tensor of the device, whose boxes are put together on the CPU, to compile nothing."""

    def __init__(self, target: Tensor) -> None:
        self._target, self._share = target, HostShare.of(target)
        shape = self._share.local_shape if self._share else target.shape
        self._local = torch.zeros(shape, dtype=target.dtype, device="cpu")
        self.buffer = self._local.detach()
        if self._share:
            as_shard(self.buffer, self._share.layout)

    def land(self) -> None:
        self._target.detach().copy_(self._share.upload(self._local) if self._share else self._local)

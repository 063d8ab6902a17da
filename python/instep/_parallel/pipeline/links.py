"""What the replicas of a pipeline send each other."""

import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from instep._base.native import core
from instep._runtime import job
from instep._runtime.mesh import Group

Form = tuple[Sequence[int], torch.dtype]


class Links:
    """It needs no process group, which threads lack."""

    def __init__(self, group: Group) -> None:
        self._backend: Any = core.make_backend(group.ordinals)

    def send(self, tensors: Sequence[Tensor], rank: int) -> None:
        if tensors:
            self._backend.send(list(tensors), rank, 0).wait()

    def receive(self, forms: Sequence[Form], rank: int) -> list[Tensor]:
        tensors = [torch.empty(shape, dtype=dtype, device=job.device()) for shape, dtype in forms]
        if tensors:
            self._backend.recv(tensors, rank, 0).wait()
        return tensors

    # These go by the device too: a replica that waited on the host would accept no tensor.
    def send_object(self, value: Any, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for part in torch.tensor(len(data), device="cpu"), data:
            self.send([part.to(job.device())], rank)

    def receive_object(self, rank: int) -> Any:
        [length] = self.receive([((), torch.long)], rank)
        [data] = self.receive([((int(length),), torch.uint8)], rank)
        return pickle.loads(data.cpu().numpy().tobytes())

"""One `fully_shard` script on two replicas: on the device, and on the CPU with Gloo."""

import copy
from functools import partial

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import instep
from gpt import GPT
from racing import Step, main
from training import training_step
from workloads import build


def sharded(model: GPT, device: str, backend: str) -> nn.Module:
    mesh = DeviceMesh.from_group(dist.new_group(backend=backend), device)
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh)
    return model


def entrants(name: str) -> tuple[Step, Step]:
    model, batch = build(name, instep.ordinal())
    ours, peer = sharded(copy.deepcopy(model), "xla", "xla"), sharded(model, "cpu", "gloo")
    return partial(training_step(ours), *batch), partial(training_step(peer), *batch)


if __name__ == "__main__":
    main(__doc__, "the CPU", entrants)

"""A tensor-parallel training step on two replicas, beside PyTorch's DTensor on Gloo."""

import copy
from functools import partial

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

import instep
from gpt import GPT
from racing import REPLICAS, Step, main
from training import training_step
from workloads import build

PLAN = {
    "tokens": "vocabulary",
    "qkv": "column:3",
    "out": "row",
    "up": "column",
    "down": "row",
    "head": "vocabulary",
}


def with_dtensor(model: GPT) -> nn.Module:
    """The same split. DTensor cuts a matrix in one run, so each rank's heads are put together."""
    with torch.no_grad():
        for block in model.blocks:
            for weight in block.qkv.parameters():
                by_rank = weight.unflatten(0, (3, REPLICAS, -1)).transpose(0, 1)
                weight.copy_(by_rank.flatten(0, 2))
    plan = {
        "tokens": RowwiseParallel(input_layouts=Replicate()),
        "blocks.*.qkv": ColwiseParallel(),
        "blocks.*.out": RowwiseParallel(),
        "blocks.*.up": ColwiseParallel(),
        "blocks.*.down": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    return parallelize_module(model, init_device_mesh("cpu", (REPLICAS,)), plan)


def entrants(name: str) -> tuple[Step, Step]:
    model, batch = build(name)
    ours = instep.parallelize(copy.deepcopy(model), instep.Mesh(tensor=REPLICAS), PLAN)
    peer = training_step(with_dtensor(model), context=loss_parallel)
    return partial(training_step(ours), *batch), partial(peer, *batch)


if __name__ == "__main__":
    main(__doc__, "DTensor", entrants)

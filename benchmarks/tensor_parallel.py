"""A tensor-parallel training step on two replicas, beside PyTorch's DTensor on Gloo."""

import copy

import torch
import torch.distributed as dist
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
from gpt import GPT, SIZES, random_rows
from timing import Times, favour_peers
from training import parse_options, race, table_cells, trainer

REPLICAS = 2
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


def measure(name: str, rounds: int) -> Times:
    torch.manual_seed(0)
    model = GPT(SIZES[name])
    ours = instep.parallelize(copy.deepcopy(model), instep.Mesh(tensor=REPLICAS), PLAN)
    rows = random_rows(SIZES[name], 0)
    peer = trainer(with_dtensor(model), rows, name, loss_parallel)
    return race(trainer(ours, rows, name), peer, rounds)


def measure_all(names: list[str], rounds: int) -> list[Times]:
    dist.init_process_group("gloo")
    return [measure(name, rounds) for name in names]


def main() -> None:
    options = parse_options(__doc__)
    favour_peers()
    results = instep.launch(measure_all, (options.sizes, options.rounds), REPLICAS)[0]
    print("| model | Instep, ms | DTensor on Gloo, ms | Instep's speed |")
    print("|---|---|---|---|")
    for name, times in zip(options.sizes, results, strict=True):
        print(f"| {table_cells(name, times)} |")


if __name__ == "__main__":
    main()

"""A tensor-parallel training step on two replicas, beside PyTorch's DTensor on Gloo."""

import argparse
import contextlib
import copy
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

import instep
from gpt import GPT, SIZES, random_rows
from step import STEPS_IN_A_ROUND
from timing import Times, favour_peers, interleave, speedup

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


def trainer(model: nn.Module, rows: Tensor, steps: int) -> Callable[[], float]:
    device = next(model.parameters()).device
    is_peer = device.type == "cpu"
    # One fused call cannot mix DTensors with plain tensors.
    kinds = (
        [each for each in model.parameters() if isinstance(each, DTensor) == is_split]
        for is_split in (False, True)
    )
    groups = [{"params": kind} for kind in kinds if kind]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, fused=is_peer)

    def train() -> float:
        for _ in range(steps):
            with loss_parallel() if is_peer else contextlib.nullcontext():
                loss = model(rows.to(device))
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return train


def measure(name: str, rounds: int) -> Times:
    torch.manual_seed(0)
    model = GPT(SIZES[name])
    ours = instep.parallelize(copy.deepcopy(model), instep.Mesh(tensor=REPLICAS), PLAN)
    rows, steps = random_rows(SIZES[name], 0), STEPS_IN_A_ROUND[name]
    contenders = {
        "instep": trainer(ours, rows, steps),
        "peer": trainer(with_dtensor(model), rows, steps),
    }
    # This compiles too.
    torch.testing.assert_close(contenders["instep"](), contenders["peer"](), rtol=1e-4, atol=0)
    return interleave(contenders, rounds)


def measure_all(names: list[str], rounds: int) -> list[Times]:
    dist.init_process_group("gloo")
    return [measure(name, rounds) for name in names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    favour_peers()
    results = instep.launch(measure_all, (options.sizes, options.rounds), REPLICAS)[0]
    print("| model | Instep, ms | DTensor on Gloo, ms | Instep's speed |")
    print("|---|---|---|---|")
    for name, times in zip(options.sizes, results, strict=True):
        ours, theirs = (
            1e3 * statistics.median(each) / STEPS_IN_A_ROUND[name] for each in times.values()
        )
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {speedup(times['instep'], times['peer'])} |")


if __name__ == "__main__":
    main()

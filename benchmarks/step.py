"""A float32 GPT training step with AdamW, beside eager PyTorch and beside DDP on Gloo."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn

import instep
from gpt import GPT, SIZES, random_rows
from timing import Times, favour_peers
from training import parse_options, race, table_cells, trainer


def measure(name: str, rounds: int) -> Times:
    torch.manual_seed(0)
    peer: nn.Module = GPT(SIZES[name])
    ours = instep.parallelize(copy.deepcopy(peer), instep.Mesh(data=instep.world_size()))
    if dist.is_initialized():
        peer = nn.parallel.DistributedDataParallel(peer, gradient_as_bucket_view=True)
    rows = random_rows(SIZES[name], instep.ordinal())
    return race(trainer(ours, rows, name), trainer(peer, rows, name), rounds)


def measure_all(names: list[str], rounds: int) -> list[Times]:
    if instep.world_size() > 1:
        dist.init_process_group("gloo")
    return [measure(name, rounds) for name in names]


def main() -> None:
    options = parse_options(__doc__)
    favour_peers()
    cores = sorted(os.sched_getaffinity(0))
    print("| replicas | cores | peer | model | Instep, ms | peer, ms | Instep's speed |")
    print("|---|---|---|---|---|---|---|")
    for replicas, used, peer in (1, 1, "eager"), (1, 2, "eager"), (2, 2, "DDP on Gloo"):
        if used > len(cores):
            continue
        os.sched_setaffinity(0, cores[:used])
        results = instep.launch(measure_all, (options.sizes, options.rounds), replicas)[0]
        for name, times in zip(options.sizes, results, strict=True):
            print(f"| {replicas} | {used} | {peer} | {table_cells(name, times)} |", flush=True)


if __name__ == "__main__":
    main()

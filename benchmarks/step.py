"""A float32 GPT training step with AdamW, beside eager PyTorch and beside DDP on Gloo."""

import argparse
import copy
import os
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

import instep
from gpt import GPT, SIZES, random_rows
from timing import Times, favour_peers, interleave, speedup

STEPS_IN_A_ROUND = {"tiny": 20, "small": 3, "wide": 2}


def trainer(model: nn.Module, rows: Tensor, steps: int) -> Callable[[], float]:
    device = next(model.parameters()).device
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=device.type == "cpu")

    def train() -> float:
        for _ in range(steps):
            loss = model(rows.to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return train


def measure(name: str, rounds: int) -> Times:
    torch.manual_seed(0)
    peer: nn.Module = GPT(SIZES[name])
    ours = instep.parallelize(copy.deepcopy(peer), instep.Mesh(data=instep.world_size()))
    if dist.is_initialized():
        peer = nn.parallel.DistributedDataParallel(peer, gradient_as_bucket_view=True)
    rows, steps = random_rows(SIZES[name], instep.ordinal()), STEPS_IN_A_ROUND[name]
    contenders = {"instep": trainer(ours, rows, steps), "peer": trainer(peer, rows, steps)}
    # This compiles too.
    torch.testing.assert_close(contenders["instep"](), contenders["peer"](), rtol=1e-4, atol=0)
    return interleave(contenders, rounds)


def measure_all(names: list[str], rounds: int) -> list[Times]:
    if instep.world_size() > 1:
        dist.init_process_group("gloo")
    return [measure(name, rounds) for name in names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    favour_peers()
    cores = sorted(os.sched_getaffinity(0))
    print("| replicas | cores | peer | model | Instep, ms | peer, ms | Instep's speed |")
    print("|---|---|---|---|---|---|---|")
    for replicas, core_count, peer in (1, 1, "eager"), (1, 2, "eager"), (2, 2, "DDP on Gloo"):
        if core_count > len(cores):
            continue
        os.sched_setaffinity(0, cores[:core_count])
        results = instep.launch(measure_all, (options.sizes, options.rounds), replicas)[0]
        for name, times in zip(options.sizes, results, strict=True):
            ours, theirs = (
                1e3 * statistics.median(each) / STEPS_IN_A_ROUND[name] for each in times.values()
            )
            ratio = speedup(times["instep"], times["peer"])
            cells = replicas, core_count, peer, name, f"{ours:.1f}", f"{theirs:.1f}", ratio
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()

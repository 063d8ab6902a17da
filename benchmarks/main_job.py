"""The loop of examples/finetune.py as it ships, on two replicas, beside DDP on Gloo."""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

import instep
from racing import REPLICAS
from timing import Times, favour_peers, print_table, speedup

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import finetune

UNTIMED = 2


def race(rounds: int) -> Times:
    sys.argv[1:] = ["--steps", str(UNTIMED + rounds + 1)]
    options = finetune.parse_options()
    dist.init_process_group("gloo")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32").train()
    peer = DistributedDataParallel(copy.deepcopy(model), gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(peer.parameters(), lr=options.lr, fused=True)
    times: Times = {"Instep": [], "DDP": []}

    def peers_step(rows: Tensor) -> None:
        batch = finetune.as_batch(rows)
        finetune.mean_loss(peer(**batch), batch).backward()
        nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def batches() -> Iterator[Tensor]:
        """The peer takes its turn while the job waits for a batch."""
        while True:
            rows = torch.randint(model.config.vocab_size, (options.batch_size, options.length + 1))
            start = time.perf_counter()
            peers_step(rows)
            middle = time.perf_counter()
            yield rows.to(instep.device())
            instep.sync(wait=True)
            times["DDP"].append(middle - start)
            times["Instep"].append(time.perf_counter() - middle)

    finetune.train(instep.parallelize(model, instep.Mesh(data=REPLICAS)), batches(), options)
    return {name: each[UNTIMED:] for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="how often each is timed")
    favour_peers()
    times = instep.launch(race, (parser.parse_args().rounds,), REPLICAS)[0]
    row = {f"{name}, ms": f"{1e3 * statistics.median(each):.0f}" for name, each in times.items()}
    row["Instep's speed"] = speedup(times["Instep"], times["DDP"])
    print_table(f"The main job on {REPLICAS} replicas", [row])


if __name__ == "__main__":
    main()

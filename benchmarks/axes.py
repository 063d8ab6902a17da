"""Each axis on two replicas beside one replica, and a pipeline beside PyTorch's own."""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import instep
from racing import REPLICAS, Step, train
from timing import Times, favour_peers, interleave, print_table, processor, speedup

SIZES = {
    "vocab_size": 2000,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "use_cache": False,
}
# The family, the batch's rows and their length, and the micro-batches.
JOBS = {
    "pipeline": ("llama", 16, 256, 16),
    "context": ("llama", 1, 4096, 1),
    "expert": ("mixtral", 8, 256, 1),
    "tensor": ("llama", 8, 256, 1),
}


def our_step(model: nn.Module, ids: Tensor, micro_batches: int) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    batch = dict.fromkeys(("input_ids", "labels"), ids.to(instep.device()))

    def step() -> Tensor:
        loss = instep.forward_backward(model, batch, micro_batches)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


class Half(nn.Module):
    """A Llama's first or second stage, cut by hand as PyTorch asks."""

    def __init__(self, model: Any, is_first: bool) -> None:
        super().__init__()
        body, half = model.model, len(model.model.layers) // 2
        self.start = body.embed_tokens if is_first else nn.Identity()
        self.positions = body.rotary_emb
        self.layers = body.layers[:half] if is_first else body.layers[half:]
        self.end = nn.Identity() if is_first else nn.Sequential(body.norm, model.lm_head)

    def forward(self, x: Tensor) -> Tensor:
        x = self.start(x)
        positions = self.positions(x, torch.arange(x.size(1))[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=positions)
        return self.end(x)


def pytorchs_step(model: nn.Module, ids: Tensor, micro_batches: int) -> Step:
    rank = dist.get_rank()
    half = Half(model, rank == 0)
    optimizer = torch.optim.AdamW(half.parameters(), 1e-4, fused=True)
    labels = F.pad(ids[:, 1:], (0, 1), value=-100)
    schedule = Schedule1F1B(
        PipelineStage(half, rank, REPLICAS, torch.device("cpu")),
        micro_batches,
        lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
    )

    def step() -> Tensor:
        losses: list[Tensor] = []
        if rank == 0:
            schedule.step(ids)
        else:
            schedule.step(target=labels, losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return instep.broadcast(torch.tensor(sum(x.item() for x in losses) / micro_batches), 1)

    return step


def race(axis: str, rounds: int) -> Times:
    family, rows, length, micro_batches = JOBS[axis]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    ids = torch.randint(config.vocab_size, (rows, length))
    own = ids.chunk(REPLICAS)[instep.ordinal()] if axis == "expert" else ids
    divided = instep.parallelize(copy.deepcopy(model), instep.Mesh(**{axis: REPLICAS}))
    steps = {"ours": our_step(divided, own, micro_batches)}
    if axis == "pipeline":
        steps["PyTorch"] = pytorchs_step(copy.deepcopy(model), ids, micro_batches)
    # One replica takes the batch in the way that suits it best, while the other waits.
    is_first = instep.ordinal() == 0
    steps["one"] = our_step(model.to(instep.device()), ids, 1) if is_first else torch.zeros(1).sum

    def together(step: Step, count: int) -> float:
        loss = train(step, count)
        instep.barrier()
        return loss

    losses = [together(step, 4) for step in steps.values()]
    if is_first:
        torch.testing.assert_close(losses, losses[-1:] * len(losses), rtol=1e-4, atol=0)
    contenders: dict[str, Callable[[], object]]
    contenders = {name: partial(together, step, 1) for name, step in steps.items()}
    return interleave(contenders, rounds)


def race_all(axes: list[str], rounds: int) -> list[Times]:
    dist.init_process_group("gloo")
    return [race(axis, rounds) for axis in axes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--axes", nargs="+", choices=JOBS, default=list(JOBS), help="which to race")
    parser.add_argument("--rounds", type=int, default=5, help="how often each is timed")
    options = parser.parse_args()
    favour_peers()
    results = instep.launch(race_all, (options.axes, options.rounds), REPLICAS)[0]
    rows = []
    for axis, times in zip(options.axes, results, strict=True):
        peer = times.get("PyTorch")
        rows.append(
            {
                "axis": axis,
                "step, ms": f"{1e3 * statistics.median(times['ours']):.0f}",
                "beside one replica": speedup(times["ours"], times["one"]),
                "beside PyTorch's on Gloo": speedup(times["ours"], peer) if peer else "",
            }
        )
    print_table(f"{REPLICAS} replicas, on an {processor()}", rows)


if __name__ == "__main__":
    main()

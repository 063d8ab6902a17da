"""One contender that uses PyTorch: `torch_worker.py CONTENDER MODEL`."""

import os
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stock_models import BUILDERS, Batch
from training import training_step
from worker import serve
from workloads import build


def eager(model: nn.Module, batch: Batch, **loop: Any) -> None:
    if os.environ["PEERS_DEVICE"] == "cpu":
        serve(partial(training_step(model, **loop), *batch))
        return
    torch.backends.cudnn.allow_tf32 = False  # Every contender computes in float32.
    serve(partial(training_step(model.cuda(), **loop), *batch), torch.cuda.synchronize)


def compiled(model: nn.Module, batch: Batch, **loop: Any) -> None:
    eager(torch.compile(model, dynamic=False), batch, **loop)


def with_instep(model: nn.Module, batch: Batch, blocks: bool = False, **loop: Any) -> None:
    import instep

    model.to(instep.device())
    called: Any = torch.compile(model, backend="instep", dynamic=False) if blocks else model
    serve(
        partial(training_step(called, **loop), *batch),
        partial(instep.sync, wait=True),
        lambda: instep.metrics()["compile_seconds"],
    )


def with_torch_xla(model: nn.Module, batch: Batch, **loop: Any) -> None:
    import torch_xla

    train = training_step(
        model.to(torch_xla.device()), fused=False, **loop
    )  # It has no fused AdamW.

    def step() -> Tensor:
        loss = train(*batch)
        torch_xla.sync()
        return loss

    serve(step, partial(torch_xla.sync, wait=True))


CONTENDERS = {
    "Instep": with_instep,
    "Instep, plain AdamW": partial(with_instep, fused=None),
    "Instep, bf16": partial(with_instep, autocast=True),
    "Instep, torch.compile": partial(with_instep, blocks=True),
    "eager": eager,
    "eager, bf16": partial(eager, autocast=True),
    "torch.compile": compiled,
    "torch_xla": with_torch_xla,
}

if __name__ == "__main__":
    contender, name = sys.argv[1:]
    loop = {"autocast": True} if os.environ["PRECISION"] == "bf16" else {}
    CONTENDERS[contender](*build(name), clips_and_reads=name in BUILDERS, **loop)

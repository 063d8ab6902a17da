"""One contender that uses PyTorch: `torch_worker.py CONTENDER MODEL`."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from training import training_step
from worker import serve
from workloads import Batch, build


def eager(model: nn.Module, batch: Batch) -> None:
    if os.environ.get("PJRT_DEVICE") != "CUDA":
        serve(partial(training_step(model), *batch))
        return
    torch.backends.cudnn.allow_tf32 = False  # Every contender computes in float32.
    serve(partial(training_step(model.cuda()), *batch), torch.cuda.synchronize)


def compiled(model: nn.Module, batch: Batch) -> None:
    eager(torch.compile(model, dynamic=False), batch)


def with_instep(model: nn.Module, batch: Batch, fused: bool = True, blocks: bool = False) -> None:
    import instep

    model.to(instep.device())
    called: Any = torch.compile(model, backend="instep", dynamic=False) if blocks else model
    serve(
        partial(training_step(called, fused=fused), *batch),
        partial(instep.sync, wait=True),
        lambda: instep.metrics()["compile_seconds"],
    )


def with_torch_xla(model: nn.Module, batch: Batch) -> None:
    import torch_xla

    train = training_step(model.to(torch_xla.device()), fused=False)  # It has no fused AdamW.

    def step() -> Tensor:
        loss = train(*batch)
        torch_xla.sync()
        return loss

    serve(step, partial(torch_xla.sync, wait=True))


class Products(TorchDispatchMode):
    """Keeps the matrix products and convolutions that run under it, with their operands."""

    NAMES = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **(kwargs or {}))
        if op.overloadpacket.__name__ in self.NAMES:
            self.calls.append(call)
        return call()


def products_alone(model: nn.Module, batch: Batch) -> None:
    with Products() as products:
        model(*batch).backward()

    @torch.no_grad()
    def step() -> float:
        for call in products.calls:
            call()
        return float("nan")

    serve(step)


CONTENDERS = {
    "Instep": with_instep,
    "Instep, plain AdamW": partial(with_instep, fused=False),
    "Instep, torch.compile": partial(with_instep, blocks=True),
    "eager": eager,
    "torch.compile": compiled,
    "torch_xla": with_torch_xla,
    "products alone": products_alone,
}

if __name__ == "__main__":
    CONTENDERS[sys.argv[1]](*build(sys.argv[2]))

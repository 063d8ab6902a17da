"""One contender of spmd.py: `spmd_worker.py CONTENDER MODEL`."""

import os
import sys
from functools import partial

import torch
from torch import Tensor

from gpt import GPT, SIZES, random_rows
from training import training_step
from worker import serve
from workloads import build

DEVICES = int(os.environ["CPU_NUM_DEVICES"])


def on_replicas(name: str) -> None:
    import instep

    model, batch = build(name, instep.ordinal())
    instep.parallelize(model, instep.Mesh(data=DEVICES), shard="parameters")
    serve(partial(training_step(model, fused=None), *batch), partial(instep.sync, wait=True))


def with_fsdp_v2(name: str) -> None:
    """The same script for torch_xla and for Instep."""
    import torch_xla
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr
    from torch_xla.experimental.spmd_fully_sharded_data_parallel import (
        SpmdFullyShardedDataParallel as Sharded,
    )

    xr.use_spmd()
    mesh = xs.Mesh(list(range(DEVICES)), (DEVICES,), ("fsdp",))
    model = build(name)[0]
    assert isinstance(model, GPT)
    for i, block in enumerate(model.blocks):
        model.blocks[i] = Sharded(block, mesh=mesh)
    # Its output is the loss, which has no dimension to divide.
    train = training_step(Sharded(model, mesh=mesh, shard_output=lambda *_: None), fused=None)
    rows = torch.cat([random_rows(SIZES[name], replica) for replica in range(DEVICES)])

    def step() -> Tensor:
        batch = rows.to(torch_xla.device())
        xs.mark_sharding(batch, mesh, ("fsdp", None))
        loss = train(batch)
        torch_xla.sync()
        return loss

    serve(step, partial(torch_xla.sync, wait=True))


if __name__ == "__main__":
    contender, name = sys.argv[1:]
    if contender == "FSDPv2":
        import instep.compat  # noqa: F401
    (on_replicas if contender == "replicas" else with_fsdp_v2)(name)

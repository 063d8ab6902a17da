"""Trains each model in each layout, and runs drawn programs, on all the devices."""

import functools

import llama
import spmd_draws
from common import folder, record, weights_of
from spmd_models import LAYOUTS, MODELS, steps

import instep
import instep.compat
from instep._runtime import spmd

# isort: split
import torch_xla.runtime as xr
from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch_xla.distributed.spmd import get_1d_mesh
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

xr.use_spmd()


def train(kind, layout):
    losses, counts = [], []
    for model, optimizer, loss in steps(kind, layout):  # noqa: B007
        losses.append(loss.item())
        counts.append(instep.metrics())
    state = [
        (spmd.sharding_of(weight).tiles, spmd.sharding_of(x).tiles)
        for weight, own in optimizer.state.items()
        for x in own.values()
        if x.shape == weight.shape
    ]
    last = {key: counts[-1][key] - counts[-2][key] for key in counts[0] if key != "fallbacks"}
    return {
        "losses": losses,
        "weights": weights_of(model),
        "last step": last,
        "fallbacks": counts[-1]["fallbacks"],
        "tiles": state,
    }


def drawn():
    return [
        spmd_draws.run(seed, "xla", marks=True) for seed in spmd_draws.seeds(spmd.device_count())
    ]


def saved_as_pretrained():
    model = llama.llama()
    policy = functools.partial(
        transformer_auto_wrap_policy, transformer_layer_cls={type(model.model.layers[0])}
    )
    wrapped = SpmdFullyShardedDataParallel(model, mesh=get_1d_mesh("fsdp"), auto_wrap_policy=policy)
    wrapped.save_pretrained(folder() / "pretrained")


cases = [drawn, saved_as_pretrained]
for kind in MODELS:
    for layout in LAYOUTS:
        cases.append(functools.partial(train, kind, layout))
        cases[-1].__name__ = f"{kind} {layout}"
record(cases, 0)

"""Probes of the patches to what would look behind a shard."""

import os

import safetensors.torch
import torch
import torch.distributed as dist
from common import PLAN, Net, batches, error_of, folder, loss_of

import instep
from instep._sharding.layout import Layout, Piece
from instep._sharding.shard import as_shard
from probing.forks import on_two, through_a_file


def a_shard():
    layout = Layout((4,), (Piece((0,), (0,), (2,)),), ())
    return as_shard(torch.ones(2), layout)


def keeps_the_file():
    (file := folder() / f"kept-{os.getpid()}").write_text("earlier")
    return "cannot be saved" in error_of(lambda: torch.save(a_shard(), file)) and (
        file.read_bytes() == b"earlier"
    )


def refuses_a_shard(save, *path):
    return "cannot be saved" in error_of(lambda: save({"weight": a_shard()}, *path))


def stages_a_part():
    stager = dist.checkpoint._state_dict_stager.StateDictStager()
    return stager.stage({"weight": a_shard()})["weight"].to_local().tolist() == [1, 1]


def refuses_to_transform(transform):
    return "torch.autograd.grad" in error_of(lambda: transform(torch.sum)(a_shard()))


def gives_a_full_state():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    def work():
        model = instep.parallelize(Net(), instep.Mesh(tensor=2), PLAN)
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        return through_a_file(state)["up.weight"].cpu().equal(Net().up.weight)

    return all(on_two(work))


def steps_without_gathering():
    def work():
        model = instep.parallelize(Net(), instep.Mesh(tensor=2), PLAN)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        loss_of(model, [x.to("xla") for x in next(batches())]).backward()
        instep.sync(wait=True)
        before = instep.metrics()["collectives"]
        optimizer.step()
        instep.sync(wait=True)
        return instep.metrics()["collectives"] - before

    return on_two(work) == [0, 0]


PROBES = {
    "_is_complete": lambda: safetensors.torch._is_complete(a_shard()),
    "torch.serialization:save": keeps_the_file,
    "safetensors.torch:save": lambda: refuses_a_shard(safetensors.torch.save),
    "save_file": lambda: refuses_a_shard(safetensors.torch.save_file, "weights"),
    "_offload_tensor": stages_a_part,
    "_wrap_tensor_for_grad": lambda: refuses_to_transform(torch.func.grad),
    "_create_batched_inputs": lambda: refuses_to_transform(torch.vmap),
    "_maybe_full_or_cpu_state_dict": gives_a_full_state,
    "profile_hook_step": steps_without_gathering,
}

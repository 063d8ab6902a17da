"""Probes of the patches to PyTorch's distributed tools."""

import os

import torch
import torch.distributed as dist
from common import Net, folder
from torch import nn

import instep
from instep._runtime import job
from probing.forks import on_two, storage_of


def frees_a_storage():
    return storage_of(1, 2).resize_(0).nbytes() == 0


def distributes(name):
    from torch.distributed.tensor import _api

    mesh = instep.Mesh(data=1).to_device_mesh()
    if name == "distribute_module":
        return _api.distribute_module(Net(), mesh).up.weight.device_mesh == mesh
    return _api.distribute_tensor(torch.ones(2), mesh).full_tensor().tolist() == [1, 1]


def chooses_the_backend():
    def work():
        dist.init_process_group()
        dist.all_reduce(x := torch.ones(()).to("xla"))
        return x.item()

    return on_two(work) == [2, 2]


def wraps_in_fsdp(module, **options):
    job.is_launched = True
    instep.Mesh(data=1).to_device_mesh()
    return dist.fsdp.FullyShardedDataParallel(module, **options).compute_device.type == "xla"


def shards_at_once():
    def work():
        dist.fsdp.fully_shard(layer := nn.Linear(1024, 1024, bias=False))
        launched = instep.metrics()["executions"]
        instep.sync(wait=True)
        return instep.metrics()["executions"] - launched, layer.weight.to_local().numel()

    return on_two(work) == [(0, 1 << 19)] * 2


def takes_inputs_from_the_host():
    mesh = instep.Mesh(data=1).to_device_mesh()
    return dist.fsdp.fully_shard(Net(), mesh=mesh)(torch.ones(4)).is_xla


def takes_the_local_rank():
    def work():
        dist.init_process_group()
        model = nn.parallel.DistributedDataParallel(Net().to("xla"), [instep.ordinal()])
        return model(torch.ones(4).to("xla")).is_xla

    return all(on_two(work))


def fakes_one_device():
    with torch._subclasses.FakeTensorMode():
        return torch.empty(1, device="xla").device == torch.device("xla:0")


def takes_a_norm():
    from torch.distributed.tensor import Shard, distribute_tensor

    def work():
        x = distribute_tensor(torch.ones(2, 2), instep.Mesh(data=2).to_device_mesh(), [Shard(0)])
        return round(x.norm().full_tensor().item(), 4)

    return on_two(work) == [2, 2]


def saves_on_another_group():
    def work():
        dist.init_process_group("xla")
        path = folder() / f"saved-{os.getppid()}"
        saving = dist.checkpoint.async_save({"x": torch.ones(2)}, checkpoint_id=path)
        total = sum(instep.all_reduce(torch.ones(())) for _ in range(2000))
        return saving.result() and total.item()

    return on_two(work) == [4000, 4000]


PROBES = {
    "_infer_reduction_dims": takes_a_norm,
    "async_save": saves_on_another_group,
    "_device_has_foreach_support": lambda: (
        nn.utils.get_total_norm(torch.ones(4).to("xla"), foreach=True) == 2
    ),
    "resize_": frees_a_storage,
    "FullyShardedDataParallel": lambda: wraps_in_fsdp(Net(), device_id=0),
    "_get_compute_device": lambda: wraps_in_fsdp(nn.ReLU()),
    "torch._subclasses.fake_tensor:FakeTensor.__new__": fakes_one_device,
    "DeviceMesh": lambda: instep.Mesh(data=1).to_device_mesh().get_group().size() == 1,
    "distribute_tensor": lambda: distributes("distribute_tensor"),
    "distribute_module": lambda: distributes("distribute_module"),
    "_init_param_group": shards_at_once,
    "_root_pre_forward": takes_inputs_from_the_host,
    "DistributedDataParallel": takes_the_local_rank,
    "init_process_group": chooses_the_backend,
}

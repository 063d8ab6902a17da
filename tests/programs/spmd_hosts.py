"""One of two hosts, each with two devices of the mock plugin. A case that raises ends the job."""

import os

import torch
from common import Net, adam, batches, error_of, folder, loss_of, record, weights_of
from torch.nn import functional as F

import instep
import instep.compat
from instep._runtime import spmd

# isort: split
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.experimental.distributed_checkpoint import CheckpointManager

xr.use_spmd()
mesh, host = xs.get_1d_mesh("data"), xr.process_index()


def sharded(model, dim):
    for weight in model.to("xla").parameters():
        spec = [None] * weight.dim()
        spec[dim] = "data"
        xs.mark_sharding(weight, mesh, spec)
    return model


def counts():
    return (
        xr.global_runtime_device_count(),
        xr.addressable_runtime_device_count(),
        spmd.local_devices(),
    )


def training():
    model = sharded(Net(), 0)
    optimizer = adam(model.parameters())
    own = [{"x": x.chunk(2)[host], "y": y.chunk(2)[host]} for x, y in batches()]
    specs = {"x": ("data", None), "y": ("data",)}
    specs = {key: xs.ShardingSpec(mesh, spec, minibatch=True) for key, spec in specs.items()}
    for batch in MpDeviceLoader(own, "xla", input_sharding=specs):
        loss = loss_of(model, (batch["x"], batch["y"]))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if host == 0:
            print(loss.exp().item(), (torch.ones(4, 4).to("xla") * 2).sum().item())
    instep.save(folder() / "saved", model=model)
    CheckpointManager(str(folder() / "managed"), 1).save(1, model.state_dict())
    loaded, restored = sharded(Net(1), -1), sharded(Net(2), -1)
    instep.load(folder() / "saved", model=loaded)
    CheckpointManager(str(folder() / "managed"), 1).restore(1, restored.state_dict())
    return [weights_of(each) for each in (model, loaded, restored)]


def random_numbers():
    found = []
    for spec in ("data", None), (None, "data"), (None, None):
        torch.manual_seed(0)
        x = xs.mark_sharding(torch.ones(7, 10).to("xla"), mesh, spec).global_tensor
        found.append((F.dropout(x) + torch.randint_like(x, 9)).cpu())
    return found


def variables():
    instep.sync(wait=True)
    names = "TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_VISIBLE_CHIPS"
    return [os.environ.get(name) for name in names]


def a_read_on_one_host():
    x = xs.mark_sharding(torch.ones(8).to("xla"), mesh, ("data",)).global_tensor
    return error_of((x.sum() if host == 0 else x.mul(2).sum()).item)


def weights_that_differ():
    x = xs.mark_sharding(torch.ones(8, 4).to("xla"), mesh, ("data", None)).global_tensor
    return error_of(Net(seed=host).to("xla")(x).sum().item)


record([counts, training, random_numbers, variables, a_read_on_one_host, weights_that_differ], host)
os._exit(0)

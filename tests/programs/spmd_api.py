"""A torch_xla script in SPMD mode, for `instep run --replicas 4`."""

import os

import torch_xla.runtime as xr

if __name__ == "__main__":
    xr.use_spmd()  # The other copies end here, before the slow imports.
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import contextlib
import copy
import functools
import gc
import io
from unittest import mock

import manual
import spmd_cases as cases
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_multiprocessing as xmp
from common import Net, adam, batches, error_of, folder, loss_of, record, weights_of
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch_xla.distributed import fsdp
from torch_xla.distributed.fsdp.wrap import always_wrap_policy, recursive_wrap
from torch_xla.distributed.spmd.debugging import visualize_tensor_sharding
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

import instep
from instep._runtime import job, spmd

spec_of = torch_xla._XLAC._get_xla_sharding_spec


def square():
    return xs.Mesh(range(4), (2, 2), ("x", "y"))


def on_device(*shape):
    return cases.counted(*shape).to("xla")


def counts():
    replicas = xr.world_size(), xr.global_device_count(), xr.process_count(), xm.xrt_world_size()
    devices = xr.global_runtime_device_count(), xr.addressable_runtime_device_count()
    return xr.is_spmd(), replicas, devices, torch_xla.devices()


def meshes():
    hybrid = xs.HybridMesh(ici_mesh_shape=(2, 1), dcn_mesh_shape=(1, 2), axis_names=("x", "y"))
    again = xs.Mesh.from_str(str(hybrid))
    return again.get_logical_mesh().tolist(), dict(again.shape()), xs.get_1d_mesh().mesh_shape


def specs():
    found = []
    for spec, _ in cases.SPECS:
        marked = xs.mark_sharding(on_device(5, 3), square(), spec)
        shards = [(x.data, x.unpadded_data, x.indices, x.replica_id) for x in marked.local_shards]
        found.append((marked.sharding_spec, marked.sharding_type.name, marked.cpu(), shards))
    return found


def loaded_shards():
    marked = xs.mark_sharding(whole := on_device(5, 3), square(), ("x", None))
    shards = marked.local_shards
    for shard in shards:
        shard.unpadded_data = -shard.unpadded_data
    marked.load_local_shards_(shards[::-1])
    loaded = whole.cpu(), spec_of(whole)
    return *loaded, xs.clear_sharding(marked) is whole, spmd.mark_of(whole)


def sharded_tensors():
    weight = on_device(4, 3).requires_grad_()
    with torch.no_grad():
        marked = xs.mark_sharding(weight, square(), ("x", None))
    (squared := marked * marked).sum().backward()
    torch.save(marked, file := io.BytesIO())
    saved, copied = torch.load(io.BytesIO(file.getvalue()), "cpu"), copy.deepcopy(marked)
    kinds = [type(x).__name__ for x in (squared, squared.global_tensor, weight.grad, saved, copied)]
    return kinds, f"{squared.sum():.1f}", weight.grad.cpu(), saved.detach(), copied.detach().cpu()


def marked_gradients():
    mesh = square()

    def squares(x):
        return xs.mark_sharding_with_gradients(x, mesh, (None, "y")).square().sum()

    found = []
    for function in (squares, torch.compile(squares, backend="openxla", fullgraph=True)):
        function(x := on_device(3, 4).requires_grad_()).backward()
        found.append((spec_of(x.grad), spmd.mark_of(x), x.grad.cpu()))
    return found


def alike():
    first = xs.mark_sharding(on_device(4, 4), square(), ("y", "x")).global_tensor
    _, second = xs.shard_as(first, on_device(4, 4) + 1)
    return spec_of(second), second.cpu()


def manual_regions():
    xs.set_global_mesh(square())
    whole = on_device(4, 3).requires_grad_()
    part = xs.enable_manual_sharding(whole, ("x", None))
    joined = xs.disable_manual_sharding(part.cumsum(0).square(), ("x", None), whole.shape)
    joined.sum().backward()
    xs.set_global_mesh(None)
    return part.shape, joined.detach().cpu(), whole.grad.cpu()


def manual_collectives():
    mesh, groups, native = square(), [[0, 2], [1, 3]], torch_xla._XLAC
    part = xs.enable_manual_sharding(on_device(4, 2), rows := ((0, 1), None), mesh=mesh)
    summed = native._xla_spmd_all_reduce(xm.REDUCE_SUM, part, 0.5, groups)
    shared = native._xla_spmd_reduce_scatter(xm.REDUCE_MAX, part, 1.0, -1, 2, groups)
    joined = [
        xs.disable_manual_sharding(x, rows, (4, x.shape[1]), mesh=mesh) for x in (summed, shared)
    ]
    crossed = error_of(lambda: native._xla_spmd_all_reduce("sum", part, 1.0, [[0, 3], [1, 2]]))
    return *(each.cpu() for each in joined), crossed


def loaders():
    batch = {"x": cases.counted(6, 3), "y": cases.counted(6)}
    rows = xs.ShardingSpec(square(), ("x", None))
    own_rows = xs.ShardingSpec(square(), ("x", "y"), minibatch=True)
    found = []
    for sharding in (rows, {"x": None, "y": xs.ShardingSpec(square(), ("y",))}, own_rows):
        [sent] = pl.MpDeviceLoader([batch], torch_xla.device(), input_sharding=sharding)
        tiles = [(mark := spmd.mark_of(x)) and mark.tiles for x in sent.values()]
        found.append((tiles, {name: x.cpu() for name, x in sent.items()}))
    return found


def second_hosts_rows():
    """What the second of two hosts would load, if it had devices 2 and 3."""
    spec = xs.ShardingSpec(square(), ("x", "y"), minibatch=True)
    shared = xs.ShardingSpec(square(), ("y", None), minibatch=True)
    with (
        mock.patch.object(job, "world_size", return_value=2),
        mock.patch.object(spmd, "local_devices", return_value=[2, 3]),
        mock.patch.object(spmd, "load_parts") as load,
    ):
        sent = xm.send_cpu_data_to_device([cases.counted(2, 3), cases.counted(2)], "xla", spec)
        error = error_of(lambda: xm.send_cpu_data_to_device(torch.ones(2, 2), "xla", shared))
    return [x.shape for x in sent], [call.args[2] for call in load.call_args_list], error


def dtensors():
    mesh = init_device_mesh("xla", (2, 2))
    first = distribute_tensor(cases.counted(4, 4).requires_grad_(), mesh, [Shard(0), Shard(0)])
    first.sum().backward()
    second = first.redistribute(square(), [Replicate(), Shard(-1)])
    return [(x.placements, x.sharding_spec) for x in (first, second)], first.grad.cpu()


def drawing():
    marked = xs.mark_sharding(on_device(4, 4, 4), square(), (None, "y", "x"))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        visualize_tensor_sharding(marked, use_color=False)
    return printed.getvalue()


def shares_of(optimizer):
    """For the weights and for their state, the fraction that a device holds."""
    weights = [x for group in optimizer.param_groups for x in group["params"]]
    state = [x for each in optimizer.state.values() for x in each.values() if x.ndim]

    def held(x):
        return torch.Size(spmd.sharding_of(x).part_shape(x.shape)).numel()

    return [sum(map(held, each)) / sum(x.numel() for x in each) for each in (weights, state)]


def fsdp_v2():
    mesh = xs.Mesh(range(4), (2, 2), ("data", "fsdp"))
    model = SpmdFullyShardedDataParallel(
        Net(), mesh=mesh, auto_wrap_policy=always_wrap_policy, extra_data_axis="data"
    )
    optimizer = adam(model.parameters())
    sharding = xs.ShardingSpec(mesh, (("data", "fsdp"), None))
    for batch in pl.MpDeviceLoader(list(batches()), "xla", input_sharding=sharding):
        loss_of(model, batch).backward()
        xm.optimizer_step(optimizer)
        optimizer.zero_grad()
    loss_of(model, batch).backward()
    texts = map(spec_of, (model.up.weight, model.up.weight.grad, model.up(batch[0])))
    return weights_of(model), *texts


def trainer():
    def make(place):
        config = {"xla": True, "xla_fsdp_v2": True, "xla_fsdp_grad_ckpt": True}
        return cases.trainer(folder() / place, fsdp=True, fsdp_config=config)

    first, second = make("first"), make("second")
    gc.freeze()  # Trainer collects often.
    first.train()
    shares = shares_of(first.optimizer)
    first.evaluate()
    first.save_model(folder() / "model")
    second.train(resume_from_checkpoint=str(folder() / "first" / "checkpoint-2"))
    return {
        "logs": first.state.log_history,
        "weights": weights_of(first.model),
        "resumed": weights_of(second.model),
        "shares": shares + shares_of(second.optimizer),
        "mesh": dict(xs.get_global_mesh().shape()),
        "checkpoints": first.model.is_activation_checkpointing,
    }


def wrapped_blocks():
    model = nn.Sequential(nn.Linear(2, 2), kept := nn.Linear(2, 2))
    wrapped, size = recursive_wrap(model, always_wrap_policy, nn.Sequential, {kept})
    return [type(x).__name__ for x in wrapped[0]], size


def replica_calls():
    """Those that mean something in a job of one."""
    [batch] = instep.loader([cases.counted(4)], instep.Mesh(data=1))
    xmp.spawn((calls := []).append, nprocs=1)
    return xm.all_reduce("sum", batch).cpu(), xm.mesh_reduce("", 3, sum), calls


def refusals():
    xs.set_global_mesh(None)
    x, mesh, line = on_device(4, 4), square(), xs.get_1d_mesh("fsdp")
    marked = xs.mark_sharding(on_device(4, 4), mesh, ("x", None))
    wrap = functools.partial(SpmdFullyShardedDataParallel, mesh=line)

    def load(change):
        marked.load_local_shards_([change(index, x) for index, x in enumerate(marked.local_shards)])

    def with_data(shard, data):
        return xs.XLAShard(data, shard.indices, shard.shard_device, shard.replica_id)

    def weight_from_outside():
        part = xs.enable_manual_sharding(x, ("x", None), mesh=mesh) * on_device(4).requires_grad_()
        xs.disable_manual_sharding(part, ("x", None), (4, 4), mesh=mesh).sum().backward()

    def send(batch, sharding):
        return list(pl.MpDeviceLoader([batch], "xla", input_sharding=sharding))

    attempts = {
        "mesh size": lambda: xs.Mesh(range(8), (2, 4)),
        "mesh ids": lambda: xs.Mesh([0, 1, 1, 2], (4,)),
        "mesh shape": lambda: xs.Mesh(range(4), (-1, 2)),
        "mesh names": lambda: xs.Mesh(range(4), (2, 2), ("x", "x")),
        "hybrid": lambda: xs.HybridMesh(ici_mesh_shape=(2, 2), dcn_mesh_shape=(1,)),
        "rank": lambda: xs.mark_sharding(x, mesh, ("x",)),
        "name": lambda: xs.mark_sharding(x, mesh, ("z", None)),
        "index": lambda: xs.ShardingSpec(mesh, (2, None)),
        "twice": lambda: xs.mark_sharding_with_gradients(x, mesh, ("x", 0)),
        "bare name": lambda: xs.mark_sharding(x, mesh, "xy"),
        "cpu": lambda: xs.mark_sharding(torch.ones(4), mesh, ("x",)),
        "unlike": lambda: xs.shard_as([x], [x[0]]),
        "no mesh": lambda: xs.enable_manual_sharding(x, ("x", None)),
        "full shape": lambda: xs.disable_manual_sharding(x, ("x", None), (4, 4), mesh=mesh),
        "outside": weight_from_outside,
        "few shards": lambda: marked.load_local_shards_(marked.local_shards[1:]),
        "shard shape": lambda: load(lambda _, shard: with_data(shard, torch.ones(4, 4))),
        "copies": lambda: load(lambda index, shard: with_data(shard, shard.data + index)),
        "keys": lambda: send({"a": x, "b": x}, {"a": None}),
        "no dict": lambda: send(x, {"a": None}),
        "minibatch": lambda: send(torch.ones(3), xs.ShardingSpec(mesh, ("x",), minibatch=True)),
        "no fsdp axis": lambda: wrap(Net(), mesh=mesh),
        "wrapped twice": lambda: wrap(wrap(Net())),
        "no forward": lambda: wrap(nn.ModuleList([Net()])),
        "auto": lambda: xr.use_spmd(auto=True),
        "groups": lambda: xm.all_reduce("sum", x, groups=[[0, 1], [2, 3]]),
        "spawn": lambda: torch_xla.launch(print),
        "launch": lambda: instep.launch(print, replicas=2),
        "fsdp v1": lambda: fsdp.XlaFullyShardedDataParallel(Net()),
        "parallelize": lambda: instep.parallelize(Net(), instep.Mesh(data=1)),
        "instep mesh": lambda: instep.Mesh(data=4),
    }
    return {name: error_of(attempt) for name, attempt in attempts.items()}


def the_manual():
    with contextlib.chdir(folder()):
        blocks = [block for block in manual.blocks() if block.scene[0] == manual.SPMD]
        for block in blocks:
            block.run()
    return len(blocks)


if __name__ == "__main__":
    names = counts, meshes, specs, loaded_shards, sharded_tensors, marked_gradients, alike
    names += manual_regions, manual_collectives, loaders, second_hosts_rows, dtensors, drawing
    record([*names, fsdp_v2, trainer, wrapped_blocks, replica_calls, refusals, the_manual], 0)

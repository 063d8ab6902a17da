"""Tries what each patch is for, with it and without it. Each try is a fork, which may crash."""

import instep.compat

# isort: split
import contextlib
import copy
import functools
import importlib
import inspect
import io
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
from unittest import mock

import accelerate
import kernels
import safetensors.torch
import torch
import torch.distributed as dist
from common import PLAN, Net, batches, eager, error_of, folder, loss_of, record, sgd, weights_of
from torch import nn
from torch.utils.data import DataLoader

import instep
import instep.lightning
from instep import model_parallel
from instep._launch.spawning import spawn
from instep._patches import patch, table
from instep._runtime import job, rehearsal
from instep._sharding.layout import Layout, Piece
from instep._sharding.shard import as_shard


def on_two(work):
    return spawn(work, 2, "fork")


def own_half():
    return [part.chunk(2)[instep.ordinal()].to("xla") for part in next(batches())]


def are_close(first, second):
    return all(torch.allclose(first[name], second[name], atol=1e-5) for name in first)


def seeds_the_device():
    torch.rand(2, device="xla").cpu()
    torch.manual_seed(7)
    return torch.xla.initial_seed() == 7


def initializes_alike(initializer):
    def work():
        model = instep.parallelize(Net(), instep.Mesh(data=2))
        initializer(model.up.weight)
        return weights_of(model)

    return are_close(*on_two(work))


def truncates_alike():
    return initializes_alike(lambda x: nn.init.trunc_normal_(x, a=-0.5, b=0.5))


def orthogonalizes_alike():
    return initializes_alike(nn.init.orthogonal_)


def fuses():
    weight = torch.ones(2, device="xla", requires_grad=True)
    weight.sum().backward()
    torch.optim.AdamW([weight], fused=True).step()
    return weight.lt(1).all()


def steps_in_one_op(foreach):
    weight = torch.ones(99, device="xla", requires_grad=True)
    weight.sum().backward()
    with torch.profiler.profile() as profile:
        torch.optim.AdamW([weight], foreach=foreach).step()
    return any(event.name == "aten::_fused_adamw_" for event in profile.events())


def compiles_into_the_step():
    double, x = torch.compile(lambda x: 2 * x, backend="openxla"), torch.ones(2).to("xla")
    return [double(x).sum().item() for _ in range(4)] == [4] * 4 and instep.metrics()["replays"]


def workers_outlast_sigterm():
    epoch = iter(DataLoader(range(40), num_workers=1))
    next(epoch)
    subprocess.run(["sh", "-c", f"kill {epoch._workers[0].pid}"], check=True)
    return len(list(epoch)) == 39


def keeps_views(through):
    whole = torch.zeros(4).to("xla")
    whole, part = through([whole, whole[2:]])
    part += 1
    return whole.tolist() == [0, 0, 1, 1]


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def pickles():
    return pickle.loads(pickle.dumps(torch.arange(4.0).to("xla"))).tolist() == [0, 1, 2, 3]


def storage_of(*values):
    return torch.tensor(values, dtype=torch.uint8).to("xla").untyped_storage()


def swaps_bytes():
    (storage := storage_of(1, 2)).byteswap(torch.int16)
    return storage.cpu().tolist() == [2, 1]


def refuses_shared_memory():
    return "Keep a DataLoader's" in error_of(
        lambda: torch.UntypedStorage._new_shared(4, device="xla")
    )


def trains_as_one(spread=lambda model: model, gradients=None, clip=None, **options):
    """One step, on two replicas and on one CPU device."""

    def step(model, batch):
        parameters = list(model.parameters())
        optimizer = sgd(parameters)
        grads = gradients(model, batch) if gradients else loss_of(model, batch).backward()
        for parameter, grad in zip(parameters, grads or (), strict=False):
            parameter.grad = grad
        if clip:
            getattr(nn.utils, clip)(parameters, 0.01)
        optimizer.step()
        return instep.full_state_dict(model)

    def work():
        return step(spread(instep.parallelize(Net(), instep.Mesh(data=2), **options)), own_half())

    found = on_two(work)
    return all(are_close(each, step(Net(), next(batches()))) for each in found)


def by_hand(model, batch):
    return torch.autograd.grad(loss_of(model, batch), list(model.parameters()))


def averages_a_temperature():
    def work():
        model = instep.parallelize(Net(), instep.Mesh(data=2))
        scale = nn.Parameter(torch.ones((), device="xla"))
        optimizer = sgd([*model.parameters(), scale])
        loss_of(lambda x: model(x) * scale, own_half()).backward()
        return scale.grad.item(), len(optimizer.param_groups)

    return len(set(on_two(work))) == 1


def skips_together():
    def work():
        model_parallel.initialize_model_parallel(2)
        model = model_parallel.layers.ColumnParallelLinear(4, 4).to("xla")
        optimizer, scaler = sgd(model.parameters()), torch.amp.GradScaler("xla", init_scale=4.0)
        scaler.scale(model(torch.ones(4, device="xla")).sum()).backward()
        if instep.ordinal():
            model.weight.grad.fill_(float("inf"))
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    return on_two(work) == [2, 2]


def kernelizes():
    model = Net().to("xla")
    return kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="xla") is model


def accelerate_starts_equal():
    return are_close(
        *on_two(lambda: weights_of(accelerate.Accelerator().prepare(Net(instep.ordinal()))))
    )


def module_of(package, on_batch=lambda _: None):
    class Module(importlib.import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, index):
            on_batch(index)
            return loss_of(self.net, batch)

        def configure_optimizers(self):
            return sgd(self.parameters())

    return Module()


QUIET = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


def one_device_steps_alone(package):
    def work():
        library, batch = importlib.import_module(package), list(batches())[instep.ordinal()]
        options = {"accelerator": "tpu", "devices": [instep.ordinal()]}
        if hasattr(library, "Trainer"):
            module = module_of(package)
            library.Trainer(max_epochs=1, **options, **QUIET).fit(module, iter([batch]))
            return weights_of(module.net)
        model, fabric = Net(), library.Fabric(**options)
        model = fabric.setup_module(model)
        optimizer = fabric.setup_optimizers(sgd(model.parameters()))
        fabric.backward(loss_of(model, fabric.to_device(batch)))
        optimizer.step()
        return weights_of(model)

    return all(
        are_close(x, eager([batch])) for x, batch in zip(on_two(work), batches(), strict=False)
    )


def stops_together(package):
    (seen := folder() / f"batches-{os.getpid()}").mkdir()

    def on_batch(index):
        if not dist.is_initialized():
            dist.init_process_group("xla")
        (seen / f"{instep.ordinal()} {index}").touch()
        if (index, instep.ordinal()) == (1, 1):
            signal.raise_signal(signal.SIGTERM)

    trainer = importlib.import_module(package).Trainer(
        accelerator="tpu", devices=2, max_epochs=1, use_distributed_sampler=False, **QUIET
    )
    with contextlib.suppress(SystemExit, instep.ReplicaError):
        trainer.fit(module_of(package, on_batch), DataLoader(list(batches(4)), None))
    # They hear of it before the next batch, and stop after that.
    return sorted(os.listdir(seen)) == [f"{i} {index}" for i in (0, 1) for index in range(3)]


def knows_no_gpu():
    with (
        mock.patch("torch_xla.runtime.device_type", return_value="CUDA"),
        accelerate.Accelerator(mixed_precision="bf16").autocast(),
    ):
        return torch.is_autocast_enabled("xla")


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


def takes_a_norm():
    from torch.distributed.tensor import Shard, distribute_tensor

    def work():
        x = distribute_tensor(torch.ones(2, 2), instep.Mesh(data=2).to_device_mesh(), [Shard(0)])
        return round(x.norm().full_tensor().item(), 4)

    return on_two(work) == [2, 2]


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


def saves_on_another_group():
    def work():
        dist.init_process_group("xla")
        path = folder() / f"saved-{os.getppid()}"
        saving = dist.checkpoint.async_save({"x": torch.ones(2)}, checkpoint_id=path)
        total = sum(instep.all_reduce(torch.ones(())) for _ in range(2000))
        return saving.result() and total.item()

    return on_two(work) == [4000, 4000]


def in_a_replica(probe):
    def attempt():
        job.is_launched = True
        torch.ones(1).to("xla")
        return probe()

    return attempt


def enters_the_device():
    with torch.accelerator.device_index(0):
        return True


ACCELERATOR = {
    "_get_accelerator": lambda: torch.get_device_module.__wrapped__() is torch.xla,
    "_accelerator_getAccelerator": torch.accelerator.is_available,
    "_accelerator_getDeviceIndex": lambda: torch.accelerator.current_device_index() == 0,
    "_accelerator_setDeviceIndex": lambda: not torch.accelerator.set_device_index(0),
    "_accelerator_exchangeDevice": enters_the_device,
    "_accelerator_maybeExchangeDevice": enters_the_device,
    "_accelerator_getStream": lambda: torch.accelerator.current_stream(0).device.type == "xla",
    "_accelerator_setStream": lambda: not torch.accelerator.set_stream(torch.xla.Stream()),
    "_accelerator_synchronizeDevice": lambda: not torch.accelerator.synchronize(),
    "_accelerator_isAllocatorInitialized": torch.accelerator.memory_stats,
    "_accelerator_emptyCache": lambda: not torch.accelerator.empty_cache(),
    "_accelerator_getDeviceStats": torch.accelerator.memory_stats,
    "_accelerator_getMemoryInfo": torch.accelerator.get_memory_info,
    "_accelerator_resetPeakStats": lambda: not torch.accelerator.reset_peak_memory_stats(),
    "_get_available_device_type": lambda: torch._utils._get_available_device_type() == "xla",
    "DataParallel": lambda: torch.nn.DataParallel(torch.nn.Identity())(1) == 1,
    "pin_memory": lambda: len(list(DataLoader(range(2), pin_memory=True))) == 2,
}

# By the end of a patch's target.
PROBES = {
    "_seed_custom_device": seeds_the_device,
    "_get_fused_kernels_supported_devices": fuses,
    "_single_tensor_adam": lambda: steps_in_one_op(foreach=False),
    "_multi_tensor_adam": lambda: steps_in_one_op(foreach=True),
    "_no_grad_trunc_normal_": truncates_alike,
    "orthogonal_": orthogonalizes_alike,
    "lookup_backend": compiles_into_the_step,
    "_set_worker_signal_handlers": workers_outlast_sigterm,
    "__deepcopy__": lambda: keeps_views(copy.deepcopy),
    "_reduce_ex_internal": lambda: keeps_views(through_a_file),
    "clone": lambda: storage_of(1, 2).clone().cpu().tolist() == [1, 2],
    "_write_file": pickles,
    "_set_from_file": pickles,
    "byteswap": swaps_bytes,
    "_new_shared": refuses_shared_memory,
    "torch.serialization:save": keeps_the_file,
    "safetensors.torch:save": lambda: refuses_a_shard(safetensors.torch.save),
    "save_file": lambda: refuses_a_shard(safetensors.torch.save_file, "weights"),
    "_offload_tensor": stages_a_part,
    "_wrap_tensor_for_grad": lambda: refuses_to_transform(torch.func.grad),
    "_create_batched_inputs": lambda: refuses_to_transform(torch.vmap),
    "_maybe_full_or_cpu_state_dict": gives_a_full_state,
    "_infer_reduction_dims": takes_a_norm,
    "profile_hook_step": steps_without_gathering,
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
    **{name: in_a_replica(probe) for name, probe in ACCELERATOR.items()},
    "__setstate__": lambda: trains_as_one(copy.deepcopy),
    "add_param_group": averages_a_temperature,
    "_get_total_norm": lambda: trains_as_one(gradients=by_hand, clip="clip_grad_norm_"),
    "clip_grad_value_": lambda: trains_as_one(gradients=by_hand, clip="clip_grad_value_"),
    "_unscale_grads_": skips_together,
    "kernelize": kernelizes,
    "prepare_model": accelerate_starts_equal,
    "is_torch_xla_available": knows_no_gpu,
}


def probe_of(row):
    name = row.target.replace(":", ".").removesuffix(".__init__").rpartition(".")[2]
    if name == "optimizer_step":
        return functools.partial(one_device_steps_alone, row.module.partition(".strategies")[0])
    if "sigterm" in name:
        return functools.partial(stops_together, re.split(r"\.(?:trainer|loops)", row.module)[0])
    return PROBES.get(row.target) or PROBES[name]


def reaches_the_director(row):
    """A save is withheld, and a path is exchanged, before the library looks at its arguments."""
    rehearsal.director = director = mock.Mock()
    director.new_store.side_effect = dist.HashStore
    director.for_writing.side_effect = director.for_reading.side_effect = InterruptedError
    function = getattr(*row.place_in(sys.modules[row.module]))
    needed = [
        x.name
        for x in inspect.signature(function).parameters.values()
        if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD
    ]
    with contextlib.suppress(Exception):
        if row.parameters == "url":
            next(dist.rendezvous(f"file://{folder()}/store", rank=0, world_size=1))
        elif row.parameters == "backend":
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            return dist.get_backend() == "xla"
        else:
            function(**dict.fromkeys([*needed, *row.parameters.split()]))
    return director.method_calls


def lift(row):
    owner, name = row.place_in(sys.modules[row.module])
    patched = getattr(owner, name)
    original = patched.__wrapped__
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(original) if is_static else original)
    patch._replace_imported({id(patched): original})


def passes(probe, lifted=None):
    def attempt():
        if lifted:
            lift(lifted)
        os._exit(0 if probe() else 1)

    (child := multiprocessing.get_context("fork").Process(target=attempt)).start()
    child.join()
    return child.exitcode == 0


def outcomes():
    rows = table.ALWAYS
    for row in rows + table.IN_A_CHECK:
        importlib.import_module(row.module)
    with_patches = functools.cache(passes)
    found = {
        (row.target, row.reason): (with_patches(probe := probe_of(row)), passes(probe, row))
        for row in rows
    }
    patch.apply(table.IN_A_CHECK)
    for row in table.IN_A_CHECK:
        probe = functools.partial(reaches_the_director, row)
        found[row.target, row.reason] = passes(probe), passes(probe, row)
        lift(row)
    return found


if __name__ == "__main__":
    os.environ |= {"INSTEP_TIMEOUT": "20", "CPU_NUM_DEVICES": "2", "GLOO_SOCKET_IFNAME": "lo"}
    os.chdir(folder())
    record([outcomes], 0)

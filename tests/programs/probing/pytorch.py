"""Probes of the patches to PyTorch's core and its optimizers."""

import copy
import pickle
import subprocess

import torch
from common import Net, batches, error_of, loss_of, sgd, weights_of
from torch import nn
from torch.utils.data import DataLoader

import instep
from instep import model_parallel
from instep._runtime import job
from probing.forks import are_close, on_two, own_half, storage_of, through_a_file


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


def pickles():
    return pickle.loads(pickle.dumps(torch.arange(4.0).to("xla"))).tolist() == [0, 1, 2, 3]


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
    **{name: in_a_replica(probe) for name, probe in ACCELERATOR.items()},
    "__setstate__": lambda: trains_as_one(copy.deepcopy),
    "add_param_group": averages_a_temperature,
    "_get_total_norm": lambda: trains_as_one(gradients=by_hand, clip="clip_grad_norm_"),
    "clip_grad_value_": lambda: trains_as_one(gradients=by_hand, clip="clip_grad_value_"),
    "_unscale_grads_": skips_together,
}

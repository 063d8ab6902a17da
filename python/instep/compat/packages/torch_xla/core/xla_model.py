"""`xm`: devices, steps, gradients and saving. The collectives are defined beside it."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TextIO

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep._base.native import core
from instep._base.optimizers import parameters_of
from instep._parallel.data.reducer import reductions_of
from instep._parallel.models import spreads_of
from instep._patches.lightning import steps_alone
from instep._runtime import job, platforms
from instep._sharding.layout import layout_of
from instep._sharding.shard import local_of
from instep._step.training import training_of

from .. import _missing, _narrowing, _steps, runtime
from ._collectives import (
    REDUCE_AND,
    REDUCE_MAX,
    REDUCE_MIN,
    REDUCE_MUL,
    REDUCE_OR,
    REDUCE_SUM,
    Groups,
    all_gather,
    all_gather_bucketized,
    all_reduce,
    all_reduce_bucketized_gradients,
    all_to_all,
    broadcast_master_param,
    collective_broadcast,
    collective_permute,
    do_on_ordinals,
    mesh_reduce,
    own_group,
    reduce_scatter,
    reduce_scatter_bucketized,
    rendezvous,
    xla_rendezvous,
)
from ._random import fork_rng, get_rng_state, set_rng_state
from ._rates import RateTracker
from ._transfer import _maybe_convert_to_cpu, is_xla_tensor, send_cpu_data_to_device

__all__ = [
    "REDUCE_AND",
    "REDUCE_MAX",
    "REDUCE_MIN",
    "REDUCE_MUL",
    "REDUCE_OR",
    "REDUCE_SUM",
    "RateTracker",
    "_fetch_gradients",
    "_maybe_convert_to_cpu",
    "add_step_closure",
    "all_gather",
    "all_gather_bucketized",
    "all_reduce",
    "all_reduce_bucketized_gradients",
    "all_to_all",
    "broadcast_master_param",
    "collective_broadcast",
    "collective_permute",
    "do_on_ordinals",
    "fork_rng",
    "get_local_ordinal",
    "get_memory_info",
    "get_ordinal",
    "get_rng_state",
    "get_xla_supported_devices",
    "is_master_ordinal",
    "is_xla_tensor",
    "mark_step",
    "master_print",
    "mesh_reduce",
    "optimization_barrier_",
    "optimizer_step",
    "recv",
    "reduce_gradients",
    "reduce_scatter",
    "reduce_scatter_bucketized",
    "rendezvous",
    "save",
    "send",
    "send_cpu_data_to_device",
    "set_replication",
    "set_rng_state",
    "unlazy",
    "wait_device_ops",
    "xla_device",
    "xla_device_hw",
    "xla_device_kind",
    "xla_real_devices",
    "xla_rendezvous",
    "xla_replication_devices",
    "xrt_world_size",
]

mark_step = _steps.sync


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    """This process's one device, whichever of the host's `n` names."""
    count = max(runtime.local_device_count(), runtime.addressable_runtime_device_count())
    if n is not None and not 0 <= n <= count:  # Old tutorials count from 1.
        raise IndexError(
            f"There is no device {n}: this host has {count}. Ask for more with "
            "`instep run --replicas N` or CPU_NUM_DEVICES."
        )
    if not core.has_joined():
        platforms.check_request()
    _narrowing.follow_environment()
    return torch.device("xla", core.current_index())


def get_xla_supported_devices(
    devkind: str | None = None, max_devices: int | None = None
) -> list[str]:
    return [str(xla_device())]


def xla_real_devices(devices: Sequence[Any] | None = None) -> list[str]:
    return [f"{runtime.device_type()}:{job.ordinal()}"] * len(devices or [None])


def xla_replication_devices(local_devices: Any = None) -> list[str]:
    return [each["name"] for each in runtime.global_runtime_device_attributes()]


def xla_device_hw(device: Any) -> str:
    return runtime.device_type()


def xla_device_kind(device: Any = None) -> str:
    return runtime.device_type().lower()


def set_replication(device: Any, devices: Any) -> None:
    """A replica is always one of its job."""


def get_ordinal(defval: int = 0) -> int:
    return runtime.global_ordinal()


def get_local_ordinal(defval: int = 0) -> int:
    return job.local_ordinal()


def xrt_world_size(defval: int = 1) -> int:
    return runtime.world_size()


def is_master_ordinal(local: bool = True) -> bool:
    return (get_local_ordinal() if local else get_ordinal()) == 0


def master_print(
    *args: Any, fd: TextIO | None = None, local: bool = False, flush: bool = False
) -> None:
    if is_master_ordinal(local):
        print(*args, file=fd or sys.stdout, flush=flush)


def add_step_closure(
    closure: Callable[..., Any], args: Sequence[Any] = (), run_async: bool = False
) -> None:
    """Calls `closure(*args)` at the next `mark_step`."""
    _steps.own.closures.append(functools.partial(closure, *args))


def wait_device_ops(devices: Sequence[str] = ()) -> None:
    job.sync(wait=True)


def unlazy(tensors: Sequence[Tensor]) -> None:
    job.sync(wait=True)


def optimization_barrier_(tensors: Sequence[Tensor]) -> None:
    """It changes no value, and Instep orders its own recomputation and gathers."""


def get_memory_info(device: Any = None) -> dict[str, int]:
    counts, limit = job.metrics(), job.memory_limit()
    return {
        "bytes_used": counts["memory_bytes"],
        "peak_bytes_used": counts["peak_memory_bytes"],
        "bytes_limit": limit,
        # Lightning reads the older names.
        "kb_free": (limit - counts["memory_bytes"]) // 1024,
        "kb_total": limit // 1024,
    }


def _fetch_gradients(optimizer: Optimizer, groups: Groups = None) -> list[Tensor]:
    """Those that are yet to be reduced over `groups`."""
    group = own_group(groups)
    peers = set(group)
    parameters = parameters_of(optimizer)
    # The mesh of `instep.parallelize` is the whole job, whether or not it has a data axis.
    spread = {key for each in spreads_of(parameters) for key in each.parameters}
    others = (x for x in parameters if id(x) not in spread and x.grad is not None)
    summed = [x for x in others if _needs_sum(x, peers)]
    if summed and len(group) > 1:
        # A wrapper, such as Accelerate's, leaves the step to the optimizer inside it.
        training_of(getattr(optimizer, "optimizer", optimizer)).summed = group, summed
    return [local_of(x.grad).data for x in summed if x.grad is not None]


def _needs_sum(parameter: Tensor, peers: set[int]) -> bool:
    reduced_over = [reduction.group for reduction in reductions_of([parameter])]
    if reduced_over and not getattr(parameter, "_is_sharded", False):
        return False  # Unlike FSDP's groups, the mesh of `instep.parallelize` is the whole job.
    if any(peers.issubset(group.ordinals) for group in reduced_over):
        return False
    layout = layout_of(parameter)
    for group in (*reduced_over, *(layout.split_over if layout else ())):
        if len(peers.intersection(group.ordinals)) > 1:
            raise ValueError(
                f"Gradients cannot be summed over replicas {sorted(peers)}, since the model is "
                f"sharded over {list(group.ordinals)}. Pass groups= of replicas that hold the "
                "same shard, or call optimizer.step() if no others do."
            )
    return True


def reduce_gradients(optimizer: Optimizer, groups: Groups = None, pin_layout: bool = True) -> None:
    _narrowing.follow_environment()
    if runtime.world_size() > 1 and not steps_alone.get():
        gradients, size = _fetch_gradients(optimizer, groups), len(own_group(groups))
        if gradients and size < job.world_size():
            _missing.say_once(
                f"As in torch_xla, gradients are summed over a group of {size} and divided by the "
                f"job's {job.world_size()} replicas, so they are not the group's mean. For that, "
                'call instep.all_reduce(gradients, "mean", group), or use instep.parallelize.'
            )
        all_reduce(REDUCE_SUM, gradients, 1 / job.world_size(), groups)


def optimizer_step(
    optimizer: Optimizer,
    barrier: bool = False,
    optimizer_args: dict[str, Any] | None = None,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    reduce_gradients(optimizer, groups)
    loss = optimizer.step(**(optimizer_args or {}))
    if barrier:
        mark_step()
    return loss


def save(
    data: Any, file_or_path: Any, master_only: bool = True, global_master: bool = False
) -> None:
    writes = not master_only or is_master_ordinal(local=not global_master)
    data = _maybe_convert_to_cpu(data, convert=writes)
    if writes:
        torch.save(data, file_or_path)


def send(value: Tensor, channel_id: int) -> Tensor:
    raise _missing.refusal("xm.send", "Use xm.collective_permute or torch.distributed.send.")


def recv(output: Tensor, channel_id: int) -> Tensor:
    raise _missing.refusal("xm.recv", "Use xm.collective_permute or torch.distributed.recv.")


__getattr__ = _missing.only(
    ("get_stablehlo", "get_stablehlo_bytecode"), __name__, _missing.SEE_DUMP
)

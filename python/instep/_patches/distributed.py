"""What lets DTensor, `fully_shard` and their kin use the device."""

import functools
import inspect
import types
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.distributed.utils import _to_kwargs

from instep._base.native import core
from instep._runtime import device_module, job, process_group, spmd
from instep._runtime.registration import as_bytes


@functools.cache
def _blind_to_xla(function: Any) -> Any:
    """The same function, in which a comparison with "xla" finds them unequal."""
    code = function.__code__
    if "xla" not in code.co_consts:
        return function
    constants = tuple("torch_xla" if each == "xla" else each for each in code.co_consts)
    blind = types.FunctionType(
        code.replace(co_consts=constants),
        function.__globals__,
        argdefs=function.__defaults__,
        closure=function.__closure__,
    )
    blind.__kwdefaults__ = function.__kwdefaults__
    return blind


def as_on_any_device(original: Any, *args: Any, **kwargs: Any) -> Any:
    """In SPMD mode, PyTorch's way for torch_xla is the right one."""
    return (original if spmd.is_on() else _blind_to_xla(original))(*args, **kwargs)


def make_groups(original: Any, mesh: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
    if device_type == "xla" and kwargs.get("_init_backend", True) and not spmd.is_on():
        process_group.ensure_default_group()
    as_on_any_device(original, mesh, device_type, *args, **kwargs)


def choose_backend(original: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    backend, device = given.get("backend"), given.get("device_id")
    names_device = getattr(device, "type", None) == "xla" or "xla" in str(backend)
    if names_device or (backend is None and job.is_launched):
        given |= {"backend": "xla", "device_id": None}
    return original(**given)


def save_beside_training(original: Any, *args: Any, **kwargs: Any) -> Any:
    group = kwargs.get("process_group")
    if dist.is_initialized() and not kwargs.get("no_dist") and dist.get_backend(group) == "xla":
        kwargs["process_group"] = _gloo_twin(group or dist.group.WORLD)
    return original(*args, **kwargs)


@functools.cache
def _gloo_twin(group: Any) -> Any:
    ranks = dist.get_process_group_ranks(group)
    return dist.new_group(ranks, backend="gloo", use_local_synchronization=True)


def name_own_device(original: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    device = given.get("device_id")
    if getattr(device, "type", None) == "xla" or (type(device) is int and job.is_launched):
        device_module.set_device(device)
        given["device_id"] = job.device()
    original(**given)
    _free_whole_weights(given["module"].parameters())


def number_own_device(original: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if len(given.get("device_ids") or ()) == 1 and any(
        x.is_xla for x in given["module"].parameters()
    ):
        device_module.set_device(given["device_ids"][0])
        given |= {"device_ids": [device_module.current_device()], "output_device": None}
    original(**given)


def _free_whole_weights(parts: Iterable[Tensor]) -> None:
    """Until the step ends, a part holds the whole tensor that it is to be cut from."""
    if any(each.is_xla for each in parts):  # type: ignore[attr-defined]
        core.sync(False)


def distribute_now(original: Any, *args: Any, **kwargs: Any) -> Any:
    module = as_on_any_device(original, *args, **kwargs)
    _free_whole_weights(module.parameters())
    return module


def shard_now(original: Any, state: Any, params: list[Tensor], *args: Any, **kwargs: Any) -> None:
    original(state, params, *args, **kwargs)
    _free_whole_weights(params)


def move_inputs(original: Any, state: Any, module: Any, args: Any, kwargs: Any) -> Any:
    is_root = state._state_ctx.iter_forward_root is None
    args, kwargs = original(state, module, args, kwargs)
    if is_root and state._device.type == "xla" and (args or kwargs):
        [args], [kwargs] = _to_kwargs(args, kwargs, state._device, False)
    return args, kwargs


def find_compute_device(original: Any, *args: Any, **kwargs: Any) -> Any:
    handle = inspect.signature(original).bind(*args, **kwargs).arguments["device_handle"]
    is_ours = handle.current_device is device_module.current_device
    return job.device() if is_ours else original(*args, **kwargs)


def has_foreach(original: Any, device: Any) -> bool:
    return bool(device.type == "xla" or original(device))


def index_the_device(original: Any, *args: Any, **kwargs: Any) -> Any:
    def indexed(x: Any) -> Any:
        is_bare = isinstance(x, torch.device | str) and str(x) == "xla"
        return torch.device("xla", core.current_index()) if is_bare else x

    return original(*map(indexed, args), **{name: indexed(x) for name, x in kwargs.items()})


def reduce_all_for_none(original: Any, dims: Any, ndim: int) -> Any:
    return original(None if dims in ([], ()) else dims, ndim)


def resize_storage(original: Any, storage: UntypedStorage, size: int) -> Any:
    if storage.device.type != "xla":
        return original(storage, size)
    core.resize_storage(as_bytes(storage), size)
    return storage

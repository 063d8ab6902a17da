"""Makes the device `torch.accelerator` in a replica, through the native functions behind that."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from instep._runtime import device_module as xla
from instep._runtime import job


def _exchange_device(index: int) -> int:
    xla.set_device(index)
    return xla.current_device()


_ANSWERS: dict[str, Callable[..., Any]] = {
    "_get_accelerator": lambda *_check: torch.device("xla"),
    "_accelerator_getAccelerator": lambda: torch.device("xla"),
    "_accelerator_getDeviceIndex": xla.current_device,
    "_accelerator_setDeviceIndex": xla.set_device,
    "_accelerator_exchangeDevice": _exchange_device,
    "_accelerator_maybeExchangeDevice": _exchange_device,
    "_accelerator_getStream": xla.current_stream,
    "_accelerator_setStream": xla.set_stream,
    "_accelerator_synchronizeDevice": xla.synchronize,
    "_accelerator_isAllocatorInitialized": xla.is_initialized,
    "_accelerator_emptyCache": xla.empty_cache,
    "_accelerator_getDeviceStats": xla.memory_stats,
    "_accelerator_getMemoryInfo": xla.mem_get_info,
    "_accelerator_resetPeakStats": xla.reset_peak_memory_stats,
}


def _in_a_replica(answer: Callable[..., Any]) -> Callable[..., Any]:
    return lambda original, *args: (answer if job.is_launched else original)(*args)


REPLACEMENTS = {name: _in_a_replica(answer) for name, answer in _ANSWERS.items()}
name_the_device = _in_a_replica(lambda: "xla")


def call_directly(
    original: Any, wrapper: nn.Module, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    if job.is_launched:
        nn.Module.__init__(wrapper)
        wrapper.module, wrapper.device_ids = module, []  # type: ignore[assignment]
    else:
        original(wrapper, module, *args, **kwargs)


def leave_unpinned(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return tensor if job.is_launched and tensor.is_cpu else original(tensor, *args, **kwargs)

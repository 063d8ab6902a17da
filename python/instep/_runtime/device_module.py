"""`torch.xla`: what PyTorch's device-generic code asks of a device."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Self

import torch

from instep._base.native import core
from instep._runtime import job, platforms

_Device = torch.device | str | int | None


def _index(device: _Device) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is None or index < 0:
        return core.current_index()
    # As in set_device(local_rank).
    return 0 if not job.is_thread_replica() and index == job.local_ordinal() else index


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return core.is_started()


# torch.utils.checkpoint saves a device's random state only if this is true.
_initialized = True


def device_count() -> int:
    return 1


def current_device() -> int:
    return core.current_index()


def set_device(device: _Device) -> None:
    if _index(device) != core.current_index():
        raise ValueError(
            f"set_device: {device} is not this replica's. Each replica has one device, which "
            "instep.device() returns and its LOCAL_RANK also names."
        )


def get_device_name(device: _Device = None) -> str:  # noqa: ARG001
    return f"XLA {platforms.current_name().upper()}"


def get_device_properties(device: _Device = None) -> SimpleNamespace:
    return SimpleNamespace(name=get_device_name(device), total_memory=job.memory_limit())


def is_bf16_supported() -> bool:
    return True


@contextlib.contextmanager
def device(device: _Device) -> Iterator[None]:
    previous = core.current_index()
    core.set_current_index(_index(device))
    try:
        yield
    finally:
        core.set_current_index(previous)


def synchronize(which: _Device = None) -> None:
    with device(which):
        core.sync(True)


class Stream(torch.Stream):
    """A device runs its work in order, so all its streams are one."""

    def __new__(cls, device: _Device = None, priority: int = 0) -> Self:
        return super().__new__(cls, torch.device("xla", _index(device)), priority=priority)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        pass


def Event(enable_timing: bool = False, **options: bool) -> torch.Event:  # noqa: N802
    """With `enable_timing`, recording one ends the step and waits for it."""
    own = torch.device("xla", core.current_index())
    return torch.Event(own, enable_timing=enable_timing, **options)


def current_stream(device: _Device = None) -> Stream:
    return Stream(device)


default_stream = current_stream


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[None]:  # noqa: ARG001
    return contextlib.nullcontext()


def set_stream(stream: torch.Stream) -> None:
    pass


# The devices that have been seeded since their tensor peers last agreed on a state.
newly_seeded: set[int] = set()


def manual_seed(seed: int) -> None:
    newly_seeded.add(_index(None))
    core.default_generator(_index(None)).manual_seed(seed)


manual_seed_all = manual_seed


def initial_seed() -> int:
    return core.default_generator(_index(None)).initial_seed()


def get_rng_state(device: _Device = None) -> torch.Tensor:
    return core.default_generator(_index(device)).get_state()


def set_rng_state(state: torch.Tensor, device: _Device = None) -> None:
    core.default_generator(_index(device)).set_state(state)


def empty_cache() -> None:
    """Returns to the system the pages that are kept for the next step."""
    core.empty_cache()


def memory_allocated(device: _Device = None) -> int:  # noqa: ARG001
    return int(core.metrics()["memory_bytes"])


def max_memory_allocated(device: _Device = None) -> int:  # noqa: ARG001
    return int(core.metrics()["peak_memory_bytes"])


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def memory_stats(device: _Device = None) -> dict[str, Any]:
    """Those of CUDA's keys that count bytes."""
    counts = {"current": memory_allocated(device), "peak": max_memory_allocated(device)}
    kinds = "active", "allocated", "reserved"
    return {f"{kind}_bytes.all.{when}": x for kind in kinds for when, x in counts.items()}


def mem_get_info(device: _Device = None) -> tuple[int, int]:
    """The free bytes, and all."""
    return job.memory_limit() - memory_allocated(device), job.memory_limit()


def reset_peak_memory_stats(device: _Device = None) -> None:  # noqa: ARG001
    core.reset_peak_memory()

"""`torch.xla`: what PyTorch's device-generic code asks of a device."""

import contextlib
from collections.abc import Iterator

import torch

from instep._base.native import core

_Device = torch.device | str | int | None


def _index(device: _Device) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return core.current_index() if index is None else index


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


def reset_peak_memory_stats(device: _Device = None) -> None:  # noqa: ARG001
    core.reset_peak_memory()

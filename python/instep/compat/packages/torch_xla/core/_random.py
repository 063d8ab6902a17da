"""The device's random state as one integer, which is how torch_xla passes it around.

The low 32 bits are the seed and the next 31 count the draws, so a small integer is a plain seed.
A state that does not fit there takes 64 bits for each, under a bit that marks it as wide.
"""

import contextlib
import struct
from collections.abc import Iterator
from typing import Any

import torch

from instep import _device_module, _host_random

_STATE = struct.Struct("=QQ")
_WIDE = 2**128


def set_rng_state(seed: int, device: Any = None) -> None:
    seed = int(seed)
    draws, low = divmod(seed % _WIDE, 2**64) if seed >= _WIDE else divmod(seed % 2**64, 2**32)
    if draws:
        _device_module.set_rng_state(_host_random.from_bytes(_STATE.pack(low, draws)))
    else:
        _device_module.manual_seed(low)


def get_rng_state(device: Any = None) -> int:
    seed, draws = _STATE.unpack(_host_random.to_bytes(_device_module.get_rng_state()))
    if seed >= 2**32 or draws >= 2**31:
        return int(_WIDE | draws << 64 | seed)
    return int(draws << 32 | seed)


@contextlib.contextmanager
def fork_rng(device: Any = None, enabled: bool = True) -> Iterator[None]:
    state: torch.Tensor = _device_module.get_rng_state()
    try:
        yield
    finally:
        if enabled:
            _device_module.set_rng_state(state)

"""The device's random state as one integer, which is how torch_xla passes it around.

The low 32 bits are the seed and the next 31 count the draws, so a small integer is a plain seed.
A state that does not fit there takes 64 bits for each, under a bit that marks it as wide.
"""

import contextlib
import struct
from collections.abc import Iterator
from typing import Any

import torch

from instep._runtime import device_module, host_random

_STATE = struct.Struct("=QQ")
_WIDE = 2**128


def set_rng_state(seed: int, device: Any = None) -> None:
    seed = int(seed)
    draws, low = divmod(seed % _WIDE, 2**64) if seed >= _WIDE else divmod(seed % 2**64, 2**32)
    if draws:
        device_module.set_rng_state(host_random.from_bytes(_STATE.pack(low, draws)))
    else:
        device_module.manual_seed(low)


def get_rng_state(device: Any = None) -> int:
    seed, draws = _STATE.unpack(host_random.to_bytes(device_module.get_rng_state()))
    if seed >= 2**32 or draws >= 2**31:
        return int(_WIDE | draws << 64 | seed)
    return int(draws << 32 | seed)


@contextlib.contextmanager
def fork_rng(device: Any = None, enabled: bool = True) -> Iterator[None]:
    state: torch.Tensor = device_module.get_rng_state()
    try:
        yield
    finally:
        if enabled:
            device_module.set_rng_state(state)

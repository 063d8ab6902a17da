"""The device's random state as one integer, which is how torch_xla passes it around.

The low 32 bits are the seed and the next 31 count the draws, so a small integer is a plain seed.
"""

import contextlib
import hashlib
import struct
from collections.abc import Iterator
from typing import Any

import torch

from instep import _device_module, _host_random

_STATE = struct.Struct("=QQ")


def set_rng_state(seed: int, device: Any = None) -> None:
    draws, low = divmod(int(seed) % 2**64, 2**32)
    _device_module.set_rng_state(_host_random.from_bytes(_STATE.pack(low, draws)))


def get_rng_state(device: Any = None) -> int:
    state = _host_random.to_bytes(_device_module.get_rng_state())
    seed, draws = _STATE.unpack(state)
    if seed >= 2**32 or draws >= 2**31:
        # It does not fit, so the generator goes on from one that does.
        seed, draws = int.from_bytes(hashlib.sha256(state).digest()[:4]), 0
        set_rng_state(seed)
    return int(draws << 32 | seed)


@contextlib.contextmanager
def fork_rng(device: Any = None, enabled: bool = True) -> Iterator[None]:
    state: torch.Tensor = _device_module.get_rng_state()
    try:
        yield
    finally:
        if enabled:
            _device_module.set_rng_state(state)

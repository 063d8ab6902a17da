"""The random streams that a replica resumes with."""

import hashlib
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from instep._runtime import device_module, host_random, job

# By the name of the generator.
States = dict[str, Any]

_SEEDED: dict[str, Callable[[int], Any]] = {
    "device": lambda seed: _state_of(torch.Generator(job.device()).manual_seed(seed)),
    "torch": lambda seed: _state_of(torch.Generator("cpu").manual_seed(seed)),
    "python": lambda seed: random.Random(seed).getstate(),
    "numpy": lambda seed: np.random.RandomState(seed).get_state(),
}


def get() -> States:
    device = host_random.to_bytes(device_module.get_rng_state())
    return host_random.get_state() | {"device": device}


def restore(states: States) -> None:
    device_module.set_rng_state(host_random.from_bytes(states["device"]))
    host_random.set_state({name: state for name, state in states.items() if name != "device"})


def digests(states: States) -> dict[str, bytes]:
    return {name: hashlib.sha256(repr(state).encode()).digest() for name, state in states.items()}


def for_data_rank(rank: int, saved: Sequence[States], differ_now: set[str]) -> States:
    """`saved` has the streams of each saved data rank, which those of the same number go on with.

    A further rank gets a new stream of each generator that differed. One saved rank does not show
    which would have, so then it is those that the script has just seeded apart.
    """
    states = dict(saved[rank % len(saved)])
    for name, digest in digests(states).items() if rank >= len(saved) else ():
        differed = any(other[name] != states[name] for other in saved)
        if differed or (len(saved) == 1 and name in differ_now):
            seed = hashlib.sha256(digest + str(rank).encode()).digest()[:4]
            states[name] = _SEEDED[name](int.from_bytes(seed))
    return states


def _state_of(generator: torch.Generator) -> bytes:
    return host_random.to_bytes(generator.get_state())

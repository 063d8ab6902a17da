"""Named streams of the device's random numbers. The names say "cuda" because fairscale's do."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from instep._runtime import device_module
from instep.model_parallel.initialize import model_group

_MODEL_PARALLEL = "model-parallel-rng"
# fairscale's distance from the shared seed to the first rank's own.
_SEED_OFFSET = 2718

_set_cuda_rng_state = device_module.set_rng_state


class CudaRNGStatesTracker:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def get_states(self) -> dict[str, Tensor]:
        return dict(self.states_)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        if name in self.states_ or seed in self.seeds_:
            raise ValueError(f"The tracker already has a stream named {name!r} or seeded {seed}.")
        self.seeds_.add(seed)
        self.states_[name] = torch.Generator("xla").manual_seed(seed).get_state()

    @contextlib.contextmanager
    def fork(self, name: str = _MODEL_PARALLEL) -> Iterator[None]:
        """Inside, the device draws from that stream."""
        if name not in self.states_:
            raise ValueError(
                f"The tracker has no stream {name!r}. Call model_parallel_cuda_manual_seed, or add."
            )
        outside = device_module.get_rng_state()
        device_module.set_rng_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = device_module.get_rng_state()
            device_module.set_rng_state(outside)


_tracker = CudaRNGStatesTracker()


def get_cuda_rng_tracker() -> CudaRNGStatesTracker:
    return _tracker


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seeds the device alike on every rank, and the tracker's default stream differently."""
    device_module.manual_seed(seed)
    _tracker.reset()
    _tracker.add(_MODEL_PARALLEL, seed + _SEED_OFFSET + model_group().rank)


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """Activation checkpointing that repeats the tracker's streams too."""
    at_start, is_repeat = _tracker.get_states(), False

    def run(*inputs: Any) -> Any:
        nonlocal is_repeat
        if not is_repeat:
            is_repeat = True
            return function(*inputs)
        present = _tracker.get_states()
        _tracker.set_states(at_start)
        try:
            return function(*inputs)
        finally:
            _tracker.set_states(present)

    return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False)

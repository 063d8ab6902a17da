"""The host's global generators: PyTorch's, Python's and NumPy's."""

import random
from typing import Any

import numpy as np
import torch

from instep._runtime import job


def to_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def from_bytes(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def get_state() -> dict[str, Any]:
    kind, key, *rest = np.random.get_state()
    return {
        "torch": to_bytes(torch.get_rng_state()),
        "python": random.getstate(),
        "numpy": (kind, np.asarray(key).tolist(), *rest),
    }


def set_state(state: dict[str, Any]) -> None:
    # Replicas that are threads share these generators, and the first speaks for all.
    if not job.is_thread_replica() or job.ordinal() == 0:
        put_state(state)


def put_state(state: dict[Any, Any]) -> None:
    """Sets those generators that `state` names, on any thread."""
    if "torch" in state:
        torch.set_rng_state(from_bytes(state["torch"]))
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])

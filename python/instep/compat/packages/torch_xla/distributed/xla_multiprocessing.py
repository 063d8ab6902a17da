"""`xmp`: starts the replicas."""

import fcntl
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from instep._launch import spawning
from instep._runtime import job

T = TypeVar("T")


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Calls `fn(ordinal, *args)` on every replica, and returns once all have."""
    spawning.keep_first_copy()
    count = 1 if nprocs == 1 else spawning.granted_replicas() or nprocs or 1
    if nprocs not in (None, count):
        warnings.warn(f"nprocs is {nprocs}, but this job has {count} replicas.", stacklevel=2)
    if count == 1 and job.world_size() == 1:
        fn(0, *args)
    else:
        spawning.spawn(functools.partial(_call, fn, args), count, start_method)


def _call(fn: Callable[..., Any], args: Sequence[Any]) -> None:
    fn(job.ordinal(), *args)


class MpModelWrapper:
    """A model that is built before the spawn, and moved after it."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def to(self, device: Any) -> torch.nn.Module:
        return self._model.to(device)


class MpSerialExecutor:
    """Lets a host's replicas run a function one at a time."""

    def run(self, fn: Callable[[], T]) -> T:
        if job.world_size() == 1:
            return fn()
        # However they were started, a host's replicas have one parent.
        lock = os.open(f"/proc/{os.getppid()}", os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return fn()
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # A data loader's workers may hold the file open.
            os.close(lock)


def create_optimized_replica_groups() -> None:
    """No order of the replicas is better than another."""

"""`xmp`: starts the replicas."""

import fcntl
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from instep._launch import spawning
from instep._runtime import job, spmd

T = TypeVar("T")


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Calls `fn(ordinal, *args)` on every replica, and then returns, or exits if they did."""
    if spmd.is_on():
        if nprocs != 1:
            raise RuntimeError(
                "In SPMD mode this process drives all of the host's devices, so it starts no "
                "replicas. Call the function directly, or leave the mode off."
            )
        fn(0, *args)
        return
    spawning.keep_first_copy()
    count = 1 if nprocs == 1 else spawning.granted_replicas() or nprocs or 1
    if nprocs not in (None, count):
        warnings.warn(f"nprocs is {nprocs}, but this job has {count} replicas.", stacklevel=2)
    if count == 1 and job.world_size() == 1:
        fn(0, *args)
    elif any(spawning.spawn(functools.partial(_exits, fn, args), count, start_method)):
        raise SystemExit  # Lightning, for one, would wait for ever for their results.


def _exits(fn: Callable[..., Any], args: Sequence[Any]) -> bool:
    try:
        fn(job.ordinal(), *args)
    except SystemExit as request:
        if request.code not in (None, 0):
            raise
        return True
    return False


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

"""Runs a function on several replicas."""

import functools
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from instep._base.native import core
from instep._base.pickling import pack
from instep._launch import processes
from instep._launch.outcome import results_of
from instep._launch.threads import run as run_on_threads
from instep._runtime import job, platforms, rehearsal

T = TypeVar("T")

# Each is a process or a thread with a whole PyTorch in it, so more is surely a slip.
MOST_REPLICAS = 256


def launch(
    fn: Callable[..., T],
    args: Sequence[Any] = (),
    replicas: int | None = None,
    platform: str | os.PathLike[str] | None = None,
    threads: bool = False,
) -> list[T]:
    """Calls `fn(*args)` on each replica, and returns the results by ordinal.

    Each replica gets its own copy of `fn` and `args`, and device tensors in a result come back on
    the CPU. If one replica fails, the rest are stopped and ReplicaError gives its traceback.

    `platform` is "cpu", "cuda", "tpu" or a PJRT plugin's file. By default PJRT_DEVICE says.
    `replicas` is by default one for each of this host's GPUs or TPU chips, and otherwise 1.
    """
    if rehearsal.director:
        rehearsal.director.become_replica(functools.partial(fn, *args), replicas)
    count, chosen = check_job(replicas, platform)
    if not callable(fn):
        raise TypeError(f"launch takes a function, not {fn!r:.80}. Pass its arguments as args.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}. Write args=(value,).")
    try:
        work = pack(functools.partial(fn, *args), "xla")
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"launch cannot copy the function or its arguments to the replicas: {error}. "
            "Make that object inside the function."
        ) from error
    return results_of((run_on_threads if threads else processes.run)(work, count, chosen))


def check_job(
    replicas: int | None, request: str | os.PathLike[str] | None
) -> tuple[int, platforms.Platform]:
    """Returns the number of replicas, and their platform."""
    platform = platforms.choose(request)
    core.timeout()
    if job.is_driving():
        raise RuntimeError(
            "In SPMD mode one process drives all the devices, so it starts no replicas. Call the "
            "function itself."
        )
    if job.world_size() > 1 or os.environ.get(processes.ROLE) == "function":
        raise RuntimeError(
            "This is already a replica, so it cannot launch more. Run a script that calls "
            "instep.launch with plain python, and not when its module is imported."
        )
    if replicas is None:
        return platform.device_count() or 1, platform
    if not isinstance(replicas, int) or not 1 <= replicas <= MOST_REPLICAS:
        raise ValueError(f"replicas must be from 1 to {MOST_REPLICAS}, not {replicas!r}.")
    platform.require(replicas)
    return replicas, platform

"""Starts replicas for a library that expects multiprocessing's ways: a fork, or a second import."""

import contextlib
import functools
import multiprocessing
import multiprocessing.spawn
import multiprocessing.util
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from instep._base.native import core
from instep._base.pickling import pack, unpack
from instep._launch import forks, processes, replica
from instep._launch.function import check_job
from instep._launch.outcome import results_of
from instep._runtime import device_module, host_random, job, platforms, rehearsal

T = TypeVar("T")

_DEVICE_COUNT = "CPU_NUM_DEVICES"

_was_counted = False


def count_replicas() -> int:
    """For a script that may divide its data by the answer."""
    global _was_counted
    count = job.world_size()
    _was_counted = True
    return count


def granted_replicas() -> int | None:
    """How many replicas this host is given, by a launcher, its hardware or CPU_NUM_DEVICES."""
    if job.spmd_devices():
        return None
    return job.local_size() if job.world_size() > 1 else devices_of_host()


def devices_of_host() -> int | None:
    if not platforms.is_settled() and (count := platforms.choose().device_count()):
        return count
    text = os.environ.get(_DEVICE_COUNT)
    if text and not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"{_DEVICE_COUNT} must be a positive integer, not {text!r}.")
    return int(text) if text else None


def keep_first_copy() -> None:
    """Ends the copies of a script under `instep run`, but for the first, which gets their cores."""
    if is_a_copy() and not rehearsal.director:
        end_other_copies()


def is_a_copy() -> bool:
    return os.environ.get(processes.ROLE) == "script" and job.world_size() > 1


def end_other_copies() -> None:
    if job.ordinal() != 0:
        job.leave()
        # An exception would run the script's handlers, which may remove what the first copy needs.
        multiprocessing.util._exit_function()  # type: ignore[attr-defined]
        replica.flush_output()
        os._exit(0)
    os.environ[_DEVICE_COUNT] = str(job.world_size())
    job.go_on_alone()
    os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))


def use_spmd() -> None:
    """Turns SPMD mode on, with the devices that would otherwise each have been a replica's."""
    if job.is_driving():
        return
    has_started = core.metrics()["lowerings"] if rehearsal.director else core.is_started()
    if has_started or job.is_thread_replica():
        raise RuntimeError(
            "SPMD mode must be turned on before the first use of the device, and not in a thread "
            "that is a replica. Call torch_xla.runtime.use_spmd() at the top of the script."
        )
    if _was_counted and is_a_copy():
        raise RuntimeError(
            "torch_xla has already told this script that it is one of several replicas, as "
            "TrainingArguments and a DistributedSampler ask, and in SPMD mode it is the only one. "
            "Call use_spmd() at the top of the script, or set XLA_USE_SPMD=1."
        )
    if rehearsal.director:
        job.drive(rehearsal.director.become_only_host())
        return
    if is_a_copy():
        end_other_copies()
    if job.world_size() == 1:
        job.drive(devices_of_host() or 1)
    elif platforms.joins_processes(platforms.choose().name):
        # A host that has a process for each device shares them out.
        job.drive((devices_of_host() or 1) if job.local_size() == 1 else 1)
    else:
        raise RuntimeError(
            f"SPMD mode cannot span this job's {job.world_size()} processes, since the CPU's "
            "plugin cannot reach another process. Run one, with `instep run --replicas N`, or use "
            "instep.parallelize."
        )


def spawn(work: Callable[[], T], count: int, start_method: str) -> list[T]:
    """Calls `work` on `count` new replicas, and returns the results by ordinal."""
    if rehearsal.director:
        rehearsal.director.become_replica(work, count)
    _, platform = check_job(count, None)
    if start_method not in multiprocessing.get_all_start_methods():
        raise ValueError(f'start_method must be "spawn" or "fork", not {start_method!r}.')
    orders = _after_import(work) if start_method != "fork" else None
    if orders is None and forks.is_possible(platform):
        return results_of(forks.run(work, count, platform))
    return results_of(processes.run(orders or _as_if_forked(work), count, platform))


def _after_import(work: Callable[[], Any]) -> bytes | None:
    """None if importing the main script again could not supply the work, as in a notebook."""
    if os.path.isfile(getattr(sys.modules["__main__"], "__file__", "")):
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
            pickled = pickle.dumps(work)
            method = multiprocessing.get_start_method(allow_none=True)
            preparation = multiprocessing.spawn.get_preparation_data("replica")
            multiprocessing.set_start_method(method, force=True)  # That call has chosen one.
            preparation["authkey"] = bytes(preparation["authkey"])
            return pickle.dumps(functools.partial(_prepare_and_run, preparation, pickled))
    return None


def _as_if_forked(work: Callable[[], Any]) -> bytes:
    try:
        pickled = pack(work, "xla")
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise RuntimeError(
            "This process has used the xla device or run a backward pass, so it cannot fork, and "
            f"the work cannot be copied to fresh replicas either: {error}. Start the replicas "
            "before that use, or make that object inside them."
        ) from error
    # The key opens the queues of a multiprocessing.Manager, through which Lightning's results come.
    preparation = {"authkey": bytes(multiprocessing.current_process().authkey)}
    states = host_random.get_state(), device_module.get_rng_state()
    return pickle.dumps(functools.partial(_prepare_and_run, preparation, pickled, states))


def _prepare_and_run(preparation: dict[str, Any], work: bytes, random_states: Any = None) -> Any:
    multiprocessing.spawn.prepare(preparation)
    function = unpack(work)
    if random_states:
        host_random.set_state(random_states[0])
        device_module.set_rng_state(random_states[1])
    return function()

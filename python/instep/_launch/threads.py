"""Replicas as threads, each on one device of a shared client."""

import functools
import threading

import torch
import torch.distributed as dist

from instep._base.native import VERSION, core
from instep._base.pickling import unpack
from instep._launch.outcome import Outcome, run_to_outcome
from instep._runtime import preemption
from instep._runtime.platforms import Platform

# A thread cannot be killed. One that is busy outside any collective is left to finish alone.
_GRACE_SECONDS = 5.0

# Teams of one size are the same devices, so two launches must not overlap.
_busy: dict[int, list[threading.Thread]] = {}


@preemption.listening()
def run(work: bytes, count: int, platform: Platform) -> list[Outcome | None]:
    if any(thread.is_alive() for thread in _busy.get(count, ())):
        raise RuntimeError(
            f"An earlier launch of {count} threads is still running. Wait for it, or use processes."
        )
    devices = core.team(count, platform.prepare())
    store = dist.HashStore()
    outcomes: list[Outcome | None] = [None] * count
    seed = torch.initial_seed()

    def join_and_work(ordinal: int) -> object:
        core.join(store, ordinal, count, "", VERSION, None)
        core.default_generator(devices[ordinal]).manual_seed(seed)
        core.set_random_stream(0)
        return unpack(work)()

    def replica(ordinal: int) -> None:
        core.set_current_index(devices[ordinal])
        # Autograd has made its threads before these devices existed.
        with torch.autograd.set_multithreading_enabled(False):
            deliver = functools.partial(outcomes.__setitem__, ordinal)
            run_to_outcome(functools.partial(join_and_work, ordinal), deliver)

    threads = _busy[count] = [
        threading.Thread(target=replica, args=(i,), name=f"replica {i}", daemon=True)
        for i in range(count)
    ]
    for thread in threads:
        thread.start()
    try:
        for thread in threads:
            while thread.is_alive() and not any(
                outcome and outcome.failure for outcome in outcomes
            ):
                thread.join(0.05)
    except KeyboardInterrupt:
        for device in devices:
            core.abandon(device, "The launch was interrupted.")
        raise
    finally:
        for thread in threads:
            thread.join(_GRACE_SECONDS / count)
    return outcomes

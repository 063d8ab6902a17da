"""Shares the processor among replicas."""

import os
from pathlib import Path


def divide_cores(count: int) -> list[set[int]]:
    """Equal, separate sets of the cores that this process may use; shared ones if they are few.

    Equal, because a loop that is split another way sums in another order, and replicas would drift.
    """
    cores = sorted(os.sched_getaffinity(0), key=_place)
    each = len(cores) // count
    if each == 0:
        return [{cores[ordinal % len(cores)]} for ordinal in range(count)]
    return [set(cores[ordinal * each : (ordinal + 1) * each]) for ordinal in range(count)]


def _place(core: int) -> tuple[int, ...]:
    """Sorts the hardware threads of one core together, and the cores of one socket."""
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    try:
        return *(
            int((topology / name).read_text()) for name in ("physical_package_id", "core_id")
        ), core
    except (OSError, ValueError):
        return 0, core, core

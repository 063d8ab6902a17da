"""Finds a layout that fits, by checking the script again in each that divides more."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

from instep._cli.check.findings import Findings
from instep._cli.check.footprint import Footprint

_SHARDINGS = None, "optimizer", "parameters"
# At most, with its gradient and an optimizer's state.
_BYTES_OF_A_WEIGHT = 24


@dataclass(frozen=True)
class Cure:
    shard: str | None
    devices: int
    # Of the largest program.
    needed_bytes: int
    # If not, it is worked out from a check on fewer devices.
    is_checked: bool


# With `shard=` replaced: the largest program's, or None if the check fails in another way.
Attempt = Callable[[str], Footprint | None]


def find_cure(findings: Findings, largest: Footprint, attempt: Attempt) -> Cure | None:
    target = findings.slice
    if findings.shardings == [] or findings.failure:
        return None
    tried = min(_SHARDINGS.index(each) for each in findings.shardings)
    for shard in _SHARDINGS[tried + 1 :] if target.devices > 1 else ():
        assert shard
        print(f'instep: it does not fit, so trying shard="{shard}"', file=sys.stderr)
        if not (found := attempt(shard)):
            return None
        if found.total <= target.usable_bytes:
            return Cure(shard, target.devices, found.total, is_checked=True)
        largest = found
    if largest.total - _BYTES_OF_A_WEIGHT * findings.weights / target.devices > target.usable_bytes:
        return None  # It is the data that does not fit.
    return _on_more_devices(largest, target.devices, target.usable_bytes)


def _on_more_devices(largest: Footprint, devices: int, usable: int) -> Cure | None:
    """What lasts from step to step is divided among them. Activations are not."""
    kept = largest.parts.get("temporaries", 0) + largest.parts.get("code", 0)
    if not largest.is_exact:
        kept = usable // 3  # Nothing was compiled, so that is left for them.
    if kept >= usable:
        return None
    divided = largest.total - kept * largest.is_exact
    times = 2 ** max(1, math.ceil(math.log2(divided / (usable - kept))))
    return Cure("parameters", devices * times, kept + divided // times, is_checked=False)

"""Tells the `step` of an optimizer from that of one which it wraps."""

import inspect
import threading

from torch.optim import Optimizer

# The code of the wrapper that PyTorch puts around every optimizer's `step`.
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


class _Running(threading.local):
    def __init__(self) -> None:
        # For each `step`, outermost first, whether its parameters are on the device.
        self.steps: list[bool] = []


_running = _Running()


def enter(is_on_device: bool) -> None:
    if _running.steps:
        del _running.steps[_true_depth() - 1 :]
    _running.steps.append(is_on_device)


def leave() -> bool:
    """Whether that was the outermost step on the device."""
    if len(_running.steps) > 1:
        del _running.steps[_true_depth() :]
    return _running.steps.pop() and not any(_running.steps)


def _true_depth() -> int:
    """No hook hears of a `step` that raised, so one that seems to be nested must be counted."""
    depth, frame = 0, inspect.currentframe()
    while frame is not None:
        depth, frame = depth + (frame.f_code is _STEP_WRAPPER), frame.f_back
    return max(depth, 1)

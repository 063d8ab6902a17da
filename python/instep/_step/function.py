"""`@instep.step`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch import Tensor

from instep._base.native import core
from instep._base.trees import leaves_of, map_leaves, move
from instep._runtime import job

P = ParamSpec("P")
T = TypeVar("T")

_NOT_GIVEN = object()


@overload
def step(function: Callable[P, T]) -> Callable[P, T]: ...
@overload
def step() -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def step(function: Any = _NOT_GIVEN) -> Any:
    """Makes each call of `function` a step of its own.

    CPU tensors among the arguments are moved to the device. If the function has run a backward
    pass, its results come back detached.
    """
    if function is _NOT_GIVEN:
        return step
    if not callable(function):
        raise TypeError(f"instep.step takes a function, not {function!r:.80}. Write @instep.step.")

    @functools.wraps(function, updated=())
    def one_step(*args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_on_device, args))
        kwargs = {name: _on_device(value) for name, value in kwargs.items()}
        job.sync()
        backward_step = core.backward_step()
        result = function(*args, **kwargs)
        if core.backward_step() != backward_step:
            result = map_leaves(result, Tensor, torch.detach)
        job.sync()
        return result

    return one_step


def _on_device(value: Any) -> Any:
    """A container that needs no change stays the caller's own, which the function may add to."""
    has_cpu_tensor = any(isinstance(each, Tensor) and each.is_cpu for each in leaves_of(value))
    return move(value, job.device()) if has_cpu_tensor else value

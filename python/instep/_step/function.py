"""`@instep.step`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch import Tensor

from instep._base.native import core
from instep._base.trees import map_leaves, swap_tensors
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

    CPU tensors among the arguments are moved to the device for the call, and writes to them are
    copied back. If the function has run a backward pass, its results come back detached.
    """
    if function is _NOT_GIVEN:
        return step
    if not callable(function):
        raise TypeError(f"instep.step takes a function, not {function!r:.80}. Write @instep.step.")

    @functools.wraps(function, updated=())
    def one_step(*args: Any, **kwargs: Any) -> Any:
        with _on_device((args, kwargs)) as ((args, kwargs), is_lent):
            job.sync()
            backward_step = core.backward_step()
            result = function(*args, **kwargs)
            if core.backward_step() != backward_step:
                result = map_leaves(result, Tensor, torch.detach)
            elif is_lent:  # It may be the caller's container, which gets its CPU tensors back.
                result = map_leaves(result, Tensor, lambda x: x)
        job.sync()
        return result

    return one_step


@contextlib.contextmanager
def _on_device(arguments: T) -> Iterator[tuple[T, bool]]:
    """The caller's containers hold the copies meanwhile, so that no write to either is lost."""
    moved: dict[int, Any] = {}
    originals: dict[int, Any] = {}

    def move(x: Any) -> Any:
        if id(x) not in moved and x.data.is_cpu:
            moved[id(x)] = copy = x.to(job.device())
            originals[id(copy)] = x
        return moved.get(id(x), x)

    lent = swap_tensors(arguments, move)
    copies = [x for x in moved.values() if isinstance(x, Tensor)]
    before = core.last_writes(copies)
    try:
        yield lent, bool(moved)
    finally:
        if moved:
            swap_tensors(arguments, lambda x: originals.get(id(x), x))
    for copy, earlier, now in zip(copies, before, core.last_writes(copies), strict=True):
        if now != earlier:
            originals[id(copy)].detach().copy_(copy.detach())

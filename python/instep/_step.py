"""Ends the step after `optimizer.step()`, and readies a data-parallel model for it."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from instep import _rehearsal
from instep._collectives import all_reduce
from instep._elementwise import check_suits_shards
from instep._mesh import Group
from instep._native import core
from instep._optimizers import parameters_of
from instep._reducer import reducers_of
from instep._sharded_state import states_of
from instep._training import training_of

# The code of the wrapper that PyTorch puts around every optimizer's `step`.
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__
# How many parameters each had state for, as its latest step began.
_state_counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _stepping_optimizers() -> Iterator[Optimizer]:
    """Those with device parameters whose `step` is running, innermost first.

    They are read off the stack: a count of our own would be wrong after a `step` that raised.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is _STEP_WRAPPER:
            optimizer = frame.f_locals["self"]
            if any(parameter.device.type == "xla" for parameter in parameters_of(optimizer)):
                yield optimizer
        frame = frame.f_back


def is_outermost(optimizer: Optimizer) -> bool:
    """Whether it steps device parameters, and not inside another optimizer's `step`."""
    return list(_stepping_optimizers()) == [optimizer]


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    parameters, is_first = parameters_of(optimizer), optimizer not in _state_counts
    training = training_of(optimizer)
    if is_first:
        training.forget_parameters()
    training.adopt(parameters)
    check_suits_shards(optimizer)
    for state in states_of(parameters):
        state.reduce()
    reducers = reducers_of(parameters)
    for reducer in reducers:
        reducer.reduce()  # In case they were set by hand, or every pass was under `no_sync`.
    _state_counts[optimizer] = len(optimizer.state)
    if is_first:
        on_device = [each for each in parameters if each.device.type == "xla"]
        if on_device and (not _rehearsal.director or _rehearsal.director.could_hold(on_device)):
            core.expect_new_state()
    if not reducers or not _needs_closure(type(optimizer).step):
        return None
    group = reducers[0].group
    if "closure" in kwargs:
        return args, {**kwargs, "closure": _with_mean_loss(kwargs["closure"], group)}
    if len(args) > 1:
        return (args[0], _with_mean_loss(args[1], group), *args[2:]), kwargs
    return None


@functools.cache
def _needs_closure(step: Callable[..., Any]) -> bool:
    """Such an optimizer, LBFGS for one, branches on the loss, so replicas must see the same."""
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def _with_mean_loss(closure: Callable[[], Any], group: Group) -> Callable[[], Any]:
    def mean_loss() -> torch.Tensor:
        return all_reduce(torch.as_tensor(closure()).detach(), "mean", group)

    return mean_loss


def _after_step(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    if core.is_started() and is_outermost(optimizer):
        parameters = parameters_of(optimizer)
        if any(reducer.has_local_gradients() for reducer in reducers_of(parameters)):
            raise RuntimeError(
                "The closure ran under no_sync, so each replica stepped on its own gradients. "
                "Call optimizer.step outside no_sync."
            )
        for state in states_of(parameters):
            state.refresh(state.shards)
        training = training_of(optimizer)
        training.before_launch()
        try:
            core.sync(False)
        except torch.OutOfMemoryError:
            _take_back_counts(optimizer)
            raise
        training.after_step()


def _take_back_counts(optimizer: Optimizer) -> None:
    """The device has refused the step, which the part of the state on the host has taken."""
    for parameter in list(optimizer.state)[_state_counts[optimizer] :]:
        del optimizer.state[parameter]
    for parameter, state in optimizer.state.items():
        count = state.get("step")
        if parameter.grad is not None and count is not None and not getattr(count, "is_xla", False):
            state["step"] = count - 1

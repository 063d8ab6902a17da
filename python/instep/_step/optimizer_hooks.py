"""Readies a parallel model for `optimizer.step()`, and ends the step after it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from instep._base.native import core
from instep._runtime import rehearsal
from instep._runtime.collectives import all_reduce
from instep._runtime.mesh import Group
from instep._step import nesting
from instep._step.training import Training, training_of


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    training = training_of(optimizer)
    training.survey()
    nesting.enter(training.is_on_device())
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    for state in training.states:
        state.end_loans()
    for reduction in training.reductions:
        # In case the gradients were set by hand, or every pass was under `no_sync`. While that
        # lasts, the closure's pass is still to come.
        if closure is None or not reduction.is_paused():
            reduction.reduce()
    training.begin_step()
    if not training.reducers or closure is None or not _needs_closure(type(optimizer).step):
        return None
    closure = _with_mean_loss(closure, training.reducers[0].group)
    if "closure" in kwargs:
        return args, {**kwargs, "closure": closure}
    return (args[0], closure, *args[2:]), kwargs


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
    if ends_step := nesting.leave():
        _end_step(training_of(optimizer))
    if rehearsal.director:
        rehearsal.director.note_step(optimizer, ends_step)


def _end_step(training: Training) -> None:
    if any(reduction.has_local_gradients() for reduction in training.reductions):
        raise RuntimeError(
            "The closure ran under no_sync, so its gradients were not averaged over the replicas. "
            "Call optimizer.step outside no_sync."
        )
    for state in training.states:
        state.refresh(state.shards)
    training.average_statistics()
    try:
        core.sync(False)
    except torch.OutOfMemoryError:
        training.take_back_step()
        raise
    training.end_step()

"""What Instep knows of each optimizer, and the checks that follow its steps."""

import dataclasses
import gc
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from instep._base.native import core
from instep._base.optimizers import parameters_of
from instep._parallel import drift, models
from instep._parallel.data.reducer import Reducer, reducers_of
from instep._parallel.data.sharded_state import State, states_of
from instep._runtime import job, rehearsal
from instep._sharding.checksums import WEIGHT_CURE, Subject, check, is_due
from instep._sharding.comparison import describe
from instep._step.adoption import adopt, free_among, refuse_late_parameters
from instep._step.elementwise import check_suits_shards

_STEPS_WORTH_A_CHECK = 64

_SEPARATE_CURE = (
    "Nothing averages its gradient, since no parallel model shares its optimizer. Put it in the "
    "model's optimizer, or parallelize its module. If each replica is meant to have its own, make "
    "it a plain tensor with requires_grad=True."
)
_RATE_CURE = (
    'A scheduler may have seen each one\'s own metric. Pass it instep.all_reduce(metric, "mean"), '
    "or in Lightning log that with sync_dist=True."
)
_SUMMED_CURE = (
    "Their gradients are summed, but their first values differed, or something else wrote to it. "
    "Seed all replicas alike before you build the model, or call xm.broadcast_master_param(model)."
)


class Training:
    """What one optimizer trains."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._membership = job.membership()
        self._steps = self._checked_steps = 0
        # The models' revision at its latest step, or -1 once that has been checked.
        self._stepped_at = -1
        # How many parameters it had state for, as its latest step began. None before the first.
        self._state_count: int | None = None
        self._adopted: dict[int, Tensor] = {}
        # The replicas over which torch_xla's calls sum its gradients, and whose gradients.
        self.summed: tuple[list[int], list[Tensor]] | None = None
        # What `survey` found, and for which parameters and models.
        self._surveyed: tuple[int, list[int]] | None = None
        self._parameters: list[Tensor] = []
        self._spreads: list[models.Spread] = []
        self.reducers: list[Reducer] = []
        self.states: list[State] = []
        self.reductions: list[Reducer | State] = []

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    def survey(self) -> None:
        """Finds how its parameters are parallel, if they or the models have changed."""
        groups = (group["params"] for group in self.optimizer.param_groups)
        ids = list(map(id, itertools.chain.from_iterable(groups)))
        if (present := (models.revision(), ids)) == self._surveyed:
            return
        self.adopt()
        check_suits_shards(self.optimizer)
        self._parameters = parameters_of(self.optimizer)
        self._spreads = models.spreads_of(self._parameters)
        self.reducers, self.states = reducers_of(self._parameters), states_of(self._parameters)
        self.reductions = [*self.states, *self.reducers]
        self._surveyed = present

    def adopt(self) -> None:
        parameters = parameters_of(self.optimizer)
        free = [each for each in free_among(parameters) if id(each) not in self._adopted]
        refuse_late_parameters(free)
        if free and (spreads := models.spreads_of(parameters)):
            self._adopted |= {id(each): each for each in free}
            adopt(free, spreads[0])

    def is_on_device(self) -> bool:
        return core.is_started() and any(each.device.type == "xla" for each in self._parameters)

    def begin_step(self) -> None:
        if self._state_count is None and self.is_on_device():
            on_device = [each for each in self._parameters if each.device.type == "xla"]
            if not rehearsal.director or rehearsal.director.could_hold(on_device):
                core.expect_new_state()
        self._state_count = len(self.optimizer.state)

    def average_statistics(self) -> None:
        for spread in self._spreads:
            spread.average_statistics()

    def take_back_step(self) -> None:
        """The device has refused it, and the part of the state on the host has taken it."""
        states = self.optimizer.state
        for parameter in list(states)[self._state_count :]:
            del states[parameter]
        for parameter, state in states.items():
            count = state.get("step")
            is_on_host = count is not None and not getattr(count, "is_xla", False)
            if parameter.grad is not None and is_on_host:
                state["step"] = count - 1

    def end_step(self) -> None:
        self._steps += 1
        self._stepped_at = models.revision()
        if is_due(self._steps):
            self._check()
        for spread in self._spreads:
            spread.inputs = None

    def _check(self) -> None:
        when = f"after step {self._steps}"
        if self._spreads or (self._holds_a_module() and _has_untrained_model()):
            check(self._subjects(), when)
        if self.summed:
            group, parameters = self.summed
            check(self._named(set(map(id, parameters)), _SUMMED_CURE, None), when, group)

    def _holds_a_module(self) -> bool:
        """One whose gradients nothing combines."""
        free = () if self.summed or not models.spreads() else free_among(self._parameters)
        return any(type(x) is nn.Parameter and x.device.type == "xla" for x in free)

    def subjects_at_rest(self, is_last: bool) -> Iterator[Subject]:
        """Checks grow rarer as a run goes on, so that short epochs do not pay for one each."""
        unchecked = self._steps - self._checked_steps
        if unchecked > (0 if is_last else min(self._steps // 8, _STEPS_WORTH_A_CHECK)):
            yield from self._subjects()

    def _subjects(self) -> Iterator[Subject]:
        self._checked_steps = self._steps
        if self._spreads:
            rates = [float(group.get("lr") or 0) for group in self.optimizer.param_groups]
            yield Subject("the learning rate", torch.tensor(rates, device="cpu"), _RATE_CURE)
        for place, spread in enumerate(self._spreads):
            spread.unwatched_epochs = None
            yield from drift.inputs_of(spread, place)
            yield from drift.weights_of(spread, place)
            yield from drift.buffers_of(spread, place)
        yield from self._named(set(self._adopted), WEIGHT_CURE, "adopted")
        # What was trained before the model became parallel, such as a fold, is no part of it.
        since = max(spread.revision for spread in self._spreads or models.spreads())
        separate = [x for x in _own_trainings() if x._stepped_at > since and not x._spreads]
        for place, other in enumerate(separate):
            other._stepped_at = -1
            free = {id(x) for x in free_among(other._parameters) if isinstance(x, nn.Parameter)}
            yield from other._named(free, _SEPARATE_CURE, ("separate", place))

    def _named(self, ids: set[int], cure: str, owner: Any) -> Iterator[Subject]:
        kind = type(self.optimizer).__name__
        for place, parameter in enumerate(self._parameters):
            if id(parameter) in ids:
                name = f"parameter {place} ({describe(parameter)}) of the {kind}"
                yield Subject(name, parameter, cure, owner=owner)


_trainings: weakref.WeakKeyDictionary[Optimizer, Training] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def _own_trainings() -> list[Training]:
    with _lock:
        return [x for x in _trainings.values() if x._membership == job.membership()]


def _has_untrained_model() -> bool:
    """Such as a frozen backbone. What is trained beside it is then meant to be parallel too."""

    def is_any_untrained() -> bool:
        held = {id(x) for each in _own_trainings() for x in parameters_of(each.optimizer)}
        unwatched = (x for x in models.spreads() if x.unwatched_epochs is not None)
        return any(x.data.size > 1 and held.isdisjoint(x.parameters) for x in unwatched)

    if not is_any_untrained():
        return False
    gc.collect()  # The replicas must agree, whichever of them still holds garbage.
    return is_any_untrained()


def check_at_rest(is_last: bool = False) -> None:
    """Every replica calls it as an epoch or a run ends, for the steps since the last check."""
    if job.world_size() == 1:
        return
    parallel = (each for each in _own_trainings() if each._spreads)
    subjects = (
        dataclasses.replace(subject, owner=(place, subject.owner))
        for place, each in enumerate(parallel)
        for subject in each.subjects_at_rest(is_last)
    )
    check(subjects, "after an epoch")


def training_of(optimizer: Optimizer) -> Training:
    with _lock:
        if optimizer not in _trainings:
            _trainings[optimizer] = Training(optimizer)
        return _trainings[optimizer]

"""What Instep knows of each optimizer, and the checks that follow its steps."""

import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from instep._base.native import core
from instep._base.optimizers import parameters_of
from instep._parallel import drift, models
from instep._parallel.data.reducer import Reducer, reducers_of
from instep._parallel.data.sharded_state import State, states_of
from instep._runtime import rehearsal
from instep._sharding.checksums import WEIGHT_CURE, Subject, check, is_due
from instep._sharding.comparison import describe
from instep._step.adoption import adopt, free_among, refuse_late_parameters
from instep._step.elementwise import check_suits_shards

_SEPARATE_CURE = (
    "Nothing averages its gradient, since no parallel model shares its optimizer. Put it in the "
    "model's optimizer, or parallelize its module. If each replica is meant to have its own, make "
    "it a plain tensor with requires_grad=True."
)
_SUMMED_CURE = (
    "Their gradients are summed, but their first values differed, or something else wrote to it. "
    "Seed all replicas alike before you build the model, or call xm.broadcast_master_param(model)."
)


class Training:
    """What one optimizer trains."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._device_index = core.current_index()
        self._steps = 0
        self._has_stepped_unchecked = False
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
        return core.is_started() and any(each.is_xla for each in self._parameters)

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
        self._has_stepped_unchecked = True
        if not is_due(self._steps):
            return
        when = f"after step {self._steps}"
        if self._spreads:
            check(self._subjects(), when)
        if self.summed:
            group, parameters = self.summed
            check(self._named(set(map(id, parameters)), _SUMMED_CURE, None), when, group)

    def _subjects(self) -> Iterator[Subject]:
        for place, spread in enumerate(self._spreads):
            spread.unwatched_epochs = None
            yield from drift.weights_of(spread, place)
            yield from drift.buffers_of(spread, place)
        yield from self._named(set(self._adopted), WEIGHT_CURE, "adopted")
        with _lock:
            others = [x for x in _trainings.values() if x._device_index == self._device_index]
        separate = [x for x in others if x._has_stepped_unchecked and not x._spreads]
        for place, other in enumerate(separate):
            other._has_stepped_unchecked = False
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


def training_of(optimizer: Optimizer) -> Training:
    with _lock:
        if optimizer not in _trainings:
            _trainings[optimizer] = Training(optimizer)
        return _trainings[optimizer]

"""Keeps equal on the replicas what an optimizer steps beside a parallel model, and watches both."""

import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from instep import _drift
from instep._comparison import describe, take_first_replicas
from instep._drift import Subject
from instep._layout import layout_of
from instep._native import core
from instep._optimizers import parameters_of
from instep._parallel_models import Spread, spreads, spreads_of
from instep._reducer import Reducer, reductions_of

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
        self._size = -1
        self._steps = 0
        self._has_stepped_unchecked = False
        self._spreads: list[Spread] = []
        self._adopted: dict[int, Tensor] = {}
        # The replicas over which torch_xla's calls sum its gradients, and whose gradients.
        self.summed: tuple[list[int], list[Tensor]] | None = None

    def adopt(self, parameters: list[Tensor]) -> None:
        """Makes those of `parameters` that are in no model as parallel as the rest."""
        if len(parameters) == self._size:
            return
        self._spreads = spreads_of(parameters)
        outside = [each for each in _free(parameters) if id(each) not in self._adopted]
        _refuse_late_parameters(outside)
        self._size = len(parameters)
        if not self._spreads or not outside:
            return
        self._adopted |= {id(each): each for each in outside}
        take_first_replicas(outside, None)
        spread = self._spreads[0]
        if spread.reducer:
            spread.reducer.take(each for each in outside if not each.is_cpu)
            if on_cpu := [each for each in outside if each.is_cpu]:
                Reducer(on_cpu, spread.data)

    def forget_parameters(self) -> None:
        """A model may be made parallel, or a library may swap them, before the first step."""
        self._size = -1

    def before_launch(self) -> None:
        for spread in self._spreads:
            spread.average_statistics()

    def after_step(self) -> None:
        self._steps += 1
        self._has_stepped_unchecked = True
        if not _drift.is_due(self._steps):
            return
        when = f"after step {self._steps}"
        if self._spreads:
            _drift.check(self._subjects(), when)
        if self.summed:
            group, parameters = self.summed
            _drift.check(self._named(set(map(id, parameters)), _SUMMED_CURE, None), when, group)

    def _subjects(self) -> Iterator[Subject]:
        for place, spread in enumerate(self._spreads):
            spread.unwatched_epochs = None
            yield from _drift.weights_of(spread, place)
            yield from _drift.buffers_of(spread, place)
        yield from self._named(set(self._adopted), _drift.WEIGHT_CURE, "adopted")
        with _lock:
            others = [x for x in _trainings.values() if x._device_index == self._device_index]
        separate = [x for x in others if x._has_stepped_unchecked and not x._spreads]
        for place, other in enumerate(separate):
            other._has_stepped_unchecked = False
            free = {id(x) for x in _free(other._parameters()) if isinstance(x, nn.Parameter)}
            yield from other._named(free, _SEPARATE_CURE, ("separate", place))

    def _parameters(self) -> list[Tensor]:
        optimizer = self._optimizer()
        return parameters_of(optimizer) if optimizer else []

    def _named(self, ids: set[int], cure: str, owner: Any) -> Iterator[Subject]:
        kind = type(self._optimizer()).__name__
        for place, parameter in enumerate(self._parameters()):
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


def install() -> None:
    """PyTorch has no hook for this, and the first step is too late: clipping comes before it."""
    add_group = Optimizer.add_param_group

    @functools.wraps(add_group)
    def add_and_adopt(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        add_group(optimizer, param_group)
        if not core.is_started():
            return
        if spreads():
            training_of(optimizer).adopt(parameters_of(optimizer))
        if any(each.is_xla for each in optimizer.param_groups[-1]["params"]):
            core.sync(False)  # Weights that are drawn on the device outlive a step that is refused.

    Optimizer.add_param_group = add_and_adopt  # type: ignore[method-assign, assignment]


def _free(parameters: list[Tensor]) -> list[Tensor]:
    """Those that are neither a parallel model's nor shards."""
    known = {key for spread in spreads_of(parameters) for key in spread.parameters}
    unknown = (each for each in parameters if id(each) not in known)
    return [each for each in unknown if not layout_of(each) and not reductions_of([each])]


def _refuse_late_parameters(outside: list[Tensor]) -> None:
    ids = set(map(id, outside))
    for spread in spreads() if ids else ():
        model = spread.model()
        for name, parameter in model.named_parameters() if model is not None else ():
            if id(parameter) in ids and not spread.is_copy:
                raise RuntimeError(
                    f"{name} was added or replaced after parallelize, so the replicas would train "
                    "it apart. Finish building and loading the model before parallelize."
                )

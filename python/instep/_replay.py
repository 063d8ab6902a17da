"""`@instep.step`: records a function's work on the device, and then replays it without Python."""

import collections
import dataclasses
import functools
import gc
import types
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch import Tensor
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks

from instep import _capturable, _rehearsal
from instep._imports import after_import
from instep._native import core
from instep._parallel import reducers_of, reductions_of
from instep._sharded_state import states_of
from instep._structure import map_leaves, move
from instep._surroundings import Surroundings, is_plain

P = ParamSpec("P")
T = TypeVar("T")

_NOT_GIVEN = object()
_MOST_RECORDINGS = 64
_MOST_UNCONFIRMED = 16
# The first calls make the optimizer's state and fill caches.
_SETBACKS_TO_WARN = 5
_GLOBAL_HOOKS = [
    hooks
    for home in (module_hooks, optimizer_hooks)
    for name, hooks in vars(home).items()
    if name.startswith("_global_") and isinstance(hooks, dict)
]


def install() -> None:
    after_import("transformers.utils.import_utils", _tell_transformers)


def _tell_transformers(utilities: Any) -> None:
    """Its models take no shortcuts that depend on their masks while a graph is being captured."""
    if is_capturing := getattr(utilities, "is_cuda_stream_capturing", None):
        utilities.is_cuda_stream_capturing = lambda: bool(_capturable.running()) or is_capturing()


@overload
def step(function: Callable[P, T]) -> Callable[P, T]: ...
@overload
def step() -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def step(function: Any = _NOT_GIVEN) -> Any:
    """Makes each call of `function` one step, and replays it once two calls have done the same.

    A replay runs none of the function's Python. It happens only while the arguments have the
    recorded shapes and all that the function can reach is as it was; otherwise the function runs
    again. CPU tensors among the arguments are moved to the device.
    """
    if function is _NOT_GIVEN:
        return step
    if not callable(function):
        raise TypeError(f"instep.step takes a function, not {function!r:.80}. Write @instep.step.")
    return _StepFunction(function)


class _StepFunction:
    __slots__ = ("__dict__", "__weakref__", "_players")

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._players: dict[int, _Player] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = vars(self)["__wrapped__"]
        if _capturable.running() or torch._C._len_torch_dispatch_stack():
            return function(*args, **kwargs)
        device = core.current_index()
        if device not in self._players:
            self._players[device] = _Player(function)
        return self._players[device].call(args, kwargs)

    def __get__(self, instance: Any, _owner: type | None = None) -> Any:
        """Each instance keeps its own recordings, which go when it does."""
        if instance is None or not hasattr(instance, "__dict__"):
            return self if instance is None else functools.partial(self, instance)
        methods = vars(instance).setdefault("_instep_steps", _Methods())
        if self not in methods:
            methods[self] = _StepFunction(types.MethodType(vars(self)["__wrapped__"], instance))
        return methods[self]

    def __reduce__(self) -> tuple[Any, ...]:
        return step, (vars(self)["__wrapped__"],)


class _Methods(dict[_StepFunction, _StepFunction]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, ()  # A copy of their object records anew.


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands for a tensor in a function's result."""

    index: int


class _Arguments:
    """One call's arguments, sorted into the tensors, which may vary, and all else."""

    def __init__(self, values: Any) -> None:
        self.values = values
        self.tensors: list[Tensor] = []
        self.objects: list[object] = []
        self.key = self._describe(values)

    def _describe(self, value: Any) -> Hashable:
        if is_plain(value):
            return type(value).__name__, value
        if isinstance(value, Tensor) and value.device.type == "xla" and not value.requires_grad:
            self.tensors.append(value)
            return Tensor
        if isinstance(value, list | tuple):
            return type(value), *map(self._describe, value)
        if isinstance(value, Mapping):
            return type(value), *((key, self._describe(item)) for key, item in value.items())
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = (getattr(value, field.name) for field in dataclasses.fields(value))
            return type(value), *map(self._describe, fields)
        self.objects.append(value)
        return id(value)


@dataclasses.dataclass(eq=False)
class _Recording:
    key: Hashable
    surroundings: Surroundings
    reductions: "_Reductions"
    tape: core.Tape
    result: Any
    is_confirmed: bool = False

    def repeats(self, other: "_Recording") -> bool:
        is_same_result = _Arguments(self.result).key == _Arguments(other.result).key
        return is_same_result and self.tape.repeats(other.tape)


class _Reductions:
    """What parallel training holds in C++ for some parameters, where no walk can see it."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._reducers, self._states = reducers_of(tensors), states_of(tensors)
        self._all = reductions_of(tensors)

    def are_held_back(self) -> bool:
        """By `no_sync`, now or in an earlier backward pass."""
        for each in self._all:
            if each.pause(False):
                each.pause(True)
                return True
        return any(reducer.has_local_gradients() for reducer in self._reducers)

    def settle(self) -> None:
        for state in self._states:
            state.reduce()
            state.refresh(state.shards)


class _Player:
    """One step function on one device."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._optimizers = _capturable.Optimizers()
        self._recordings: collections.deque[_Recording] = collections.deque(maxlen=_MOST_RECORDINGS)
        # For each tensor argument its last offset, and those whose offset has been seen to change.
        self._offsets: dict[tuple[Any, ...], int] = {}
        self._moving: set[tuple[Any, ...]] = set()
        self._setbacks = 0
        self._calls_to_skip = 0
        self._has_warned = False

    def call(self, args: Any, kwargs: Any) -> Any:
        arguments = _Arguments((args, kwargs))
        if any(isinstance(each, Tensor) and each.is_cpu for each in arguments.objects):
            arguments = _Arguments(
                move(arguments.values, torch.device("xla", core.current_index()))
            )
        copies = self._copy_moving_views(arguments.tensors)
        if copies:
            values = map_leaves(arguments.values, Tensor, lambda x: copies.get(id(x), (x,))[0])
            arguments = _Arguments(values)
        self._optimizers.send_rates()
        result = self._replay_or_run(arguments)
        for copy, view in copies.values():
            if copy._version > 0:
                view.copy_(copy)
        if _rehearsal.director:
            _rehearsal.director.count_step(self._optimizers.stepped)
        return result

    def _copy_moving_views(self, tensors: list[Tensor]) -> dict[int, tuple[Tensor, Tensor]]:
        """A recording is for one offset, so `data[i : i + 8]` is passed as a copy."""
        copies = {}
        for i, tensor in enumerate(tensors):
            place, offset = (i, tensor.untyped_storage().nbytes()), int(tensor.storage_offset())
            if offset and self._offsets.setdefault(place, offset) != offset:
                self._moving.add(place)
            if place in self._moving:
                with torch.inference_mode(False):
                    copies[id(tensor)] = tensor.clone(), tensor
        return copies

    def _replay_or_run(self, arguments: _Arguments) -> Any:
        key = arguments.key, _modes()
        recording, miss = self._find(key, arguments.tensors)
        if recording and recording.is_confirmed and not recording.reductions.are_held_back():
            recording.reductions.settle()
            if (tensors := recording.tape.replay(arguments.tensors)) is not None:
                self._setbacks = 0
                return _fill(recording.result, tensors)
        if self._calls_to_skip:
            self._calls_to_skip -= 1
            return self._run(arguments)
        for each in list(self._recordings):
            if each is not recording and each.surroundings.is_outdated():
                self._recordings.remove(each)  # It keeps alive what has been replaced.
        result, made = self._record(key, arguments)
        if isinstance(made, _Recording):
            if recording:
                self._recordings.remove(recording)
                made.is_confirmed = made.repeats(recording)
                miss = None if made.is_confirmed else "does something else in each call"
            self._recordings.appendleft(made)
        if setback := made if isinstance(made, str) else miss:
            self._note_setback(setback)
        return result

    def _find(self, key: Hashable, tensors: list[Tensor]) -> tuple[_Recording | None, str | None]:
        """The recording that holds for a call, or else why none does, if that is a fault."""
        alike = [recording for recording in self._recordings if recording.key == key]
        miss = None
        for recording in alike:
            if recording.tape.fits(tensors):
                if not (change := recording.surroundings.change()):
                    return recording, None
                miss = miss or f"depends on {change}, which keeps changing. {_cure_for(change)}"
        if self._recordings and not alike:
            miss = "keeps getting other numbers or objects as arguments. Pass tensors"
        if sum(not recording.is_confirmed for recording in alike) >= _MOST_UNCONFIRMED:
            miss = miss or "keeps meeting new shapes, or changed CPU tensors. Pad to a few sizes"
        return None, miss

    def _run(self, arguments: _Arguments) -> Any:
        args, kwargs = arguments.values
        with self._optimizers.adopting():
            result = self._function(*args, **kwargs)
        core.sync(False)
        return result

    def _record(self, key: Hashable, arguments: _Arguments) -> tuple[Any, _Recording | str | None]:
        """Runs the function. Returns its result, and a recording or why there is none."""
        others = [*arguments.objects, *self._optimizers.stepped, *_GLOBAL_HOOKS]
        surroundings = Surroundings(self._function, others, self._optimizers.has_rate)
        reductions = _Reductions(surroundings.tensors)
        if reductions.are_held_back():
            return self._run(arguments), None
        reductions.settle()
        host_randomness = surroundings.random_states()
        args, kwargs = arguments.values
        capture = core.Capture(arguments.tensors, surroundings.tensors)
        try:
            with self._optimizers.adopting():
                result = self._function(*args, **kwargs)
            if reductions.are_held_back():
                return result, None
            reductions.settle()
        finally:
            capture.stop()

        if capture.obstacle():
            return result, capture.obstacle()
        leaves: list[Any] = []
        template = map_leaves(result, Tensor, functools.partial(_take_tensor, leaves))
        if any(tensor.grad_fn for tensor in leaves):
            if not capture.has_backward():
                return result, "returns a tensor to differentiate. Call backward in it, or no_grad"
            leaves = [tensor.detach() for tensor in leaves]
            result = _fill(template, leaves)
        if change := surroundings.change():
            return result, f"changes {change}. Do that outside"
        if _Arguments(arguments.values).key != arguments.key:
            return result, "changes its arguments. Return what is new"
        if surroundings.has_iterator or surroundings.random_states() != host_randomness:
            return result, "draws on the host, or from an iterator. Pass that as an argument"
        if _Arguments(template).objects:
            return result, "returns an object that is no tensor, number or container of them"
        if capture.has_strays(leaves):
            gc.collect()
        if not (tape := capture.finish(leaves)):
            return result, capture.obstacle()
        return result, _Recording(key, surroundings, reductions, tape, template)

    def _note_setback(self, reason: str) -> None:
        self._setbacks += 1
        if self._setbacks < _SETBACKS_TO_WARN:
            return
        # Recording takes time, so it is tried ever more rarely.
        self._calls_to_skip = 4 << min(self._setbacks - _SETBACKS_TO_WARN, 8)
        if not self._has_warned:
            self._has_warned = True
            name = getattr(self._function, "__qualname__", "The step function")
            warnings.warn(f"{name} is not replayed, because it {reason}.", stacklevel=5)


def _cure_for(change: str) -> str:
    # The schedulers put new numbers in the optimizer's groups, so a tensor there would not stay.
    if change in ("`betas`", "`momentum`"):
        return "Give OneCycleLR or CyclicLR cycle_momentum=False"
    return "Keep that in a tensor"


def _take_tensor(tensors: list[Tensor], tensor: Tensor) -> _Slot:
    tensors.append(tensor)
    return _Slot(len(tensors) - 1)


def _fill(template: Any, tensors: list[Tensor]) -> Any:
    return map_leaves(template, _Slot, lambda slot: tensors[slot.index])


def _modes() -> Hashable:
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("xla") and torch.get_autocast_dtype("xla"),
        torch.get_default_dtype(),
        torch._C._len_torch_function_stack(),
    )

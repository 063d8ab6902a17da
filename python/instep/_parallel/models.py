"""The models that are spread over a mesh: those given to `parallelize`, and their copies."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from instep._base.native import core
from instep._base.trees import leaves_of
from instep._parallel.axes import Axes
from instep._parallel.data.reducer import Reducer, ReducerOfCopy, reducers_of
from instep._runtime import job
from instep._runtime.mesh import MARK, Mesh, mesh_of
from instep._sharding.layout import layout_or_whole


class Spread:
    """What Instep knows of one parallel model."""

    def __init__(
        self, model: nn.Module, mesh: Mesh, reducer: Reducer | None, is_copy: bool
    ) -> None:
        self.model = weakref.ref(model)
        self.axes = Axes.of(mesh)
        # The first is the replicas whose batches differ.
        self.data, self.tensor = self.axes.batch, self.axes.tensor
        # That of all but experts.
        self.reducer = reducer
        # Weak, as it refers to the model, whose calls keep it alive.
        self._pipeline: Callable[[], Any] = lambda: None
        self.is_copy = is_copy
        # The same on every replica, but for a copy.
        self.number = 0 if is_copy else core.next_serial()
        self.mark = vars(model)[MARK]
        self.revision = revision()
        self.membership = job.membership()
        # By their ids, which they keep from being given to others.
        self.parameters: dict[int, Tensor] = {}
        # Those outside it that share its optimizer.
        self.adopted: list[Tensor] = []
        # Where the buffers lie that a forward pass may update or replace.
        self._buffers: list[tuple[dict[str, Any], str]] = []
        # What it was first called with since the last step, which tensor peers must agree on.
        self.inputs: list[Tensor] | None = None
        # The epochs that it has been through with no optimizer to watch it. None once one does.
        self.unwatched_epochs: int | None = None if is_copy else 0

    @property
    def pipeline(self) -> Any:
        """What runs it, if it is divided among stages. A copy gathers its weights instead."""
        return self._pipeline()

    @pipeline.setter
    def pipeline(self, pipeline: Any) -> None:
        self._pipeline = weakref.ref(pipeline)

    def include(self, module: nn.Module) -> None:
        self.parameters |= {id(each): each for each in module.parameters(recurse=False)}
        if not isinstance(module, _BatchNorm):  # Those use the whole batch already.
            self._buffers += [(module._buffers, name) for name in _saved_buffers(module)]

    def note_inputs(self, inputs: Any) -> None:
        if self.inputs is None and torch.is_grad_enabled():
            given = (x for x in leaves_of(inputs) if type(x) is Tensor)
            self.inputs = [x.detach() for x in given if x.device.type == "xla"]

    def average_statistics(self) -> None:
        if not self._buffers or self.data.size == 1:
            return
        buffers = [x for table, name in self._buffers if (x := table.get(name)) is not None]
        applied = set(map(id, core.average_statistics(buffers, self.data.ordinals)))
        if applied and (model := self.model()) is not None:
            name = next(name for name, x in named_saved_buffers(model) if id(x) in applied)
            raise RuntimeError(
                f"The replicas have drifted apart: the buffer {name} took a mean over each one's "
                "own batch, and that was put to use before the optimizer's step could average it. "
                'Pass the mean through instep.all_reduce(mean, "mean"), or register the buffer '
                "with persistent=False if each is meant to have its own."
            )


_spreads: weakref.WeakKeyDictionary[nn.Module, Spread] = weakref.WeakKeyDictionary()
_by_mark: weakref.WeakValueDictionary[int, Spread] = weakref.WeakValueDictionary()
_lock = threading.RLock()
_revision = 0


def revision() -> int:
    """It changes whenever a model becomes parallel, or stops being so."""
    return _revision


def note_change() -> None:
    global _revision
    with _lock:
        _revision += 1


def remember(model: nn.Module, mesh: Mesh, reducer: Reducer | None) -> Spread:
    mark = dict(mesh.axes)
    for module in model.modules():
        vars(module)[MARK] = mark
    spread = Spread(model, mesh, reducer, is_copy=False)
    for module in model.modules():
        spread.include(module)
    with _lock:
        _spreads[model] = _by_mark[id(mark)] = spread
    note_change()
    return spread


def forget(model: nn.Module) -> None:
    with _lock:
        for module in model.modules():
            _spreads.pop(module, None)
            vars(module).pop(MARK, None)
    note_change()


def rejoin(module: nn.Module) -> None:
    """A copy's modules come here one by one, each after its children."""
    if (mesh := mesh_of(module)) is None:
        return
    mark = vars(module)[MARK]
    with _lock:
        spread = _by_mark.get(id(mark))
        if spread is None:
            copies = Axes.of(mesh).copies
            reducer = ReducerOfCopy(copies) if copies.size > 1 else None
            spread = _by_mark[id(mark)] = Spread(module, mesh, reducer, is_copy=True)
        if not spread.is_copy:
            return  # A shallow copy, with the same parameters.
        if (root := spread.model()) is None or any(root is each for each in module.modules()):
            spread.model = weakref.ref(module)
        _spreads[module] = spread
    own = module.parameters(recurse=False)
    new = [x for x in own if not reducers_of([x]) and not layout_or_whole(x).data]
    spread.include(module)
    if spread.reducer:
        spread.reducer.take(x for x in new if not layout_or_whole(x).expert)
    experts = [x for x in new if layout_or_whole(x).expert]
    if experts and spread.axes.expert_copies.size > 1:
        ReducerOfCopy(spread.axes.expert_copies).take(experts)


def note_inputs(module: nn.Module, args: Any, kwargs: Any) -> None:
    """A forward pre-hook. They are kept in every step, so that all steps are one program."""
    spread = _by_mark.get(id(vars(module).get(MARK)))
    if spread is not None:
        spread.note_inputs((args, kwargs))


def spreads() -> list[Spread]:
    """This replica's, in the order of their making."""
    with _lock:
        found = dict.fromkeys(_spreads.values())
    return [each for each in found if each.membership == job.membership()]


def spreads_of(parameters: Iterable[Tensor]) -> list[Spread]:
    ids = set(map(id, parameters))
    return [spread for spread in spreads() if not ids.isdisjoint(spread.parameters)]


def _saved_buffers(module: nn.Module) -> list[str]:
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def named_saved_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in model.named_modules():
        for name in _saved_buffers(module):
            if (buffer := module._buffers[name]) is not None:
                yield f"{prefix}.{name}".lstrip("."), buffer

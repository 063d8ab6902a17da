"""Shards a model's parameters, and so their gradients and optimizer state, on the data axis."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from instep._base.native import core
from instep._parallel.blocks import is_block_of
from instep._parallel.calls import Call, wrap_call
from instep._runtime.mesh import Group
from instep._sharding import checksums
from instep._sharding.cutting import keep_share, share_of
from instep._sharding.layout import (
    all_of,
    layout_of,
    layout_or_whole,
    local_shape,
    locally,
    set_layout,
)
from instep._sharding.shard import NOT_FOR_A_FILE, Shard, as_shard, local_of
from instep._sharding.whole import own_part, refuse_transforms

_KINDS = ("optimizer", "parameters")
_WRITE_CURE = (
    "Each wrote other values to it in the forward pass, and one shard of each would be kept. "
    "Combine what goes into it, as with instep.all_reduce, or make it a buffer."
)


@dataclass(frozen=True)
class _Slot:
    """Where a module keeps a sharded parameter. A tied one has several."""

    table: dict[str, Any]
    name: str
    place: int


@dataclass
class _Loan:
    """Whole tensors that stand in some slots while a module runs, by their places."""

    slots: list[_Slot]
    wholes: dict[int, Tensor]
    last_writes: list[int]


@dataclass(frozen=True)
class _Packer:
    """Experts are sharded over other replicas than the rest, and so have a state of their own."""

    states: tuple["State", ...]

    def __call__(self, x: Tensor) -> core.SavedTensor:
        for state in self.states:
            if (saved := state.pack(x)).is_parameter():
                break
        return saved


class State(core.ShardedState):
    """The shards of one model. Each of them refers to it."""

    def __init__(
        self,
        parameters: list[nn.Parameter],
        dims: list[int],
        group: Group,
        keeps_whole: bool,
        bare: bool,
    ) -> None:
        cuts = [(dim, local_shape(each)[dim]) for each, dim in zip(parameters, dims, strict=True)]
        super().__init__(cuts, group.ordinals, keeps_whole)
        self.group = group
        self.shards = parameters
        self._dims = dims
        self._keeps_whole = keeps_whole
        self._loans: list[_Loan] = []
        self._writes = 0
        self._tensor_layouts = [layout_of(parameter) for parameter in parameters]
        for parameter, dim in zip(parameters, dims, strict=True):
            expert = layout_or_whole(parameter).expert
            keep_share(parameter, dim, group, bare=bare)
            set_layout(parameter, replace(layout_or_whole(parameter), data=group, expert=expert))
            parameter._instep_state = self  # type: ignore[attr-defined]
        core.sync(False)  # Each rank cuts at other offsets, and one that gathers must not differ.

    def reduce(self) -> None:
        """Reduces what passes under `no_sync` have left on each replica."""
        pairs = zip(self.shards, self.take_deferred(self.shards), strict=True)
        grads: dict[Tensor, Tensor] = {shard: grad for shard, grad in pairs if grad is not None}
        if grads:  # Through autograd, for the sake of the parameters' hooks.
            with locally():
                edges = list(map(torch.autograd.graph.get_gradient_edge, grads))
            torch.autograd.backward(edges, list(grads.values()))

    def settle(self) -> None:
        """Ends the step with whole copies up to date, so that a replica can evaluate alone."""
        if all(shard.device.type == "xla" for shard in self.shards):
            self.refresh(self.shards)
            core.sync(False)

    def gathering(self, name: str, slots: list[_Slot], call: Call) -> Call:
        """Wraps a module's call so that `slots` hold whole tensors while it runs."""

        def call_with_wholes(*args: Any, **kwargs: Any) -> Any:
            # Usually an enclosing module has gathered them.
            needed = [
                slot for slot in slots if slot.table.get(slot.name) is self.shards[slot.place]
            ]
            if not needed or _is_offloaded(self.shards[needed[0].place]):
                return call(*args, **kwargs)
            refuse_transforms()
            places = sorted({slot.place for slot in needed})
            shards = [self.shards[place] for place in places]
            inputs = [x for x in _tensors_in((args, kwargs)) if x.is_floating_point()]
            wholes = self.enter(name, places, shards, inputs[0] if inputs else None)
            loan = _Loan(needed, dict(zip(places, wholes, strict=True)), core.last_writes(wholes))
            result = None
            self._loans.append(loan)
            try:
                self._lend(loan)
                with self._saving_no_parameters():
                    result = call(*args, **kwargs)
                return result
            finally:
                self._loans.pop()
                self.leave(_tensors_in(result))
                self._take_back(loan)

        return call_with_wholes

    def end_loans(self) -> None:
        """For an optimizer that steps inside a module's call, after which they would be old."""
        for loan in self._loans:
            self._take_back(loan)

    def _lend(self, loan: _Loan) -> None:
        for slot in loan.slots:
            slot.table[slot.name] = whole = loan.wholes[slot.place]
            if layout := self._tensor_layouts[slot.place]:
                mark = as_shard if isinstance(self.shards[slot.place], Shard) else set_layout
                mark(whole, layout)

    def _take_back(self, loan: _Loan) -> None:
        slots, wholes, loan.slots, loan.wholes = loan.slots, loan.wholes, [], {}
        replaced = {}
        for slot in slots:
            if (held := slot.table.get(slot.name)) is not wholes[slot.place] and held is not None:
                replaced[slot.place] = held
            slot.table[slot.name] = self.shards[slot.place]
        present = zip(
            wholes, core.last_writes(list(wholes.values())), loan.last_writes, strict=False
        )
        written = {place: wholes[place] for place, now, before in present if now != before}
        if written or replaced:
            self._keep(written | replaced, {slot.place: slot.name for slot in slots})

    def _keep(self, wholes: dict[int, Tensor], names: dict[int, str]) -> None:
        """Takes this replica's part of what a forward pass wrote."""
        # One replica may evaluate alone.
        self._writes += torch.is_grad_enabled()
        if torch.is_grad_enabled() and checksums.is_due(self._writes):
            subjects = (
                checksums.Subject(f"the parameter {names[place]}", x, _WRITE_CURE, owner=place)
                for place, x in wholes.items()
            )
            checksums.check(subjects, "after a forward pass", self.group)
        for place, whole in wholes.items():
            shard, values = self.shards[place], local_of(whole)
            within, shape = share_of(
                all_of(values.shape), values.shape, self._dims[place], self.group
            )
            with locally():
                shard.data.copy_(own_part(values, within, shape))
            self.keep_whole(place, shard, values)

    def _saving_no_parameters(self) -> contextlib.AbstractContextManager[None]:
        # Hooks that are there already may be a checkpoint's, which saves nothing. And what a
        # checkpoint recomputes is about to be used.
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        outer = hooks[0] if hooks else _Packer(())
        if (
            self._keeps_whole
            or not torch.is_grad_enabled()
            or not isinstance(outer, _Packer)
            or self in outer.states
            or torch._C._current_graph_task_id() >= 0
        ):
            return contextlib.nullcontext()
        packer = _Packer((*outer.states, self))
        return torch.autograd.graph.saved_tensors_hooks(packer, core.SavedTensor.unpack)

    def __reduce__(self) -> NoReturn:
        raise TypeError(NOT_FOR_A_FILE)


def check_kind(caller: str, kind: str | None) -> None:
    if kind is not None and kind not in _KINDS:
        raise ValueError(
            f'{caller}: shard must be "optimizer", "parameters" or None, not {kind!r}.'
        )


def shard_state(
    model: nn.Module,
    group: Group,
    kind: str,
    bare: bool = False,
    among: Iterable[nn.Parameter] | None = None,
) -> list[nn.Parameter]:
    """Turns parameters into shards, in place. Returns those that it leaves whole."""
    keeps_whole = kind == "optimizer"

    def gains(parameter: nn.Parameter) -> bool:
        # A frozen parameter has no optimizer state.
        has_state = parameter.requires_grad or not keeps_whole
        return group.size > 1 and local_shape(parameter).numel() > 1 and has_state

    # A part of the model may have been sharded on its own.
    parameters = [x for x in (model.parameters() if among is None else among) if not states_of([x])]
    chosen = [parameter for parameter in parameters if gains(parameter)]
    left_whole = [parameter for parameter in parameters if not gains(parameter)]
    if not chosen:
        return left_whole
    _refuse_writes_in_forward(model)
    blocks = set() if keeps_whole else set(_blocks(model, _size(model) // 2))
    dims = [_dim_to_cut(local_shape(parameter), group.size) for parameter in chosen]
    state = State(chosen, dims, group, keeps_whole, bare)
    places = {id(parameter): place for place, parameter in enumerate(chosen)}
    # Every module gathers for itself if need be: it may be called alone, or by a checkpoint.
    for name, module in model.named_modules():
        if slots := list(_slots(module, blocks, places)):
            wrap_call(
                module, functools.partial(state.gathering, name or type(model).__name__, slots)
            )
            if not all(isinstance(state.shards[slot.place], Shard) for slot in slots):
                module._instep_state = state  # A copy could not gather them, so let it refuse.
    model.register_load_state_dict_post_hook(_settle)
    state.settle()
    return left_whole


def _settle(model: nn.Module, _keys: Any) -> None:
    for state in states_of(model.parameters()):
        state.settle()


def states_of(parameters: Iterable[Tensor]) -> list[State]:
    found = [getattr(parameter, "_instep_state", None) for parameter in parameters]
    return [state for state in dict.fromkeys(found) if state is not None]


def _is_offloaded(shard: Tensor) -> bool:
    """On the CPU, a shard gathers itself as it is used."""
    with locally():
        return isinstance(shard, Shard) and shard.is_cpu


def _tensors_in(structure: Any) -> list[Tensor]:
    """They only time the gathers, so subclasses, which may act when touched, are left alone."""
    return [leaf for leaf in tree_leaves(structure) if type(leaf) is Tensor]


def _refuse_writes_in_forward(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ValueError(
                f"parallelize: {name or 'the model'} has max_norm, which rewrites its weight in "
                "the forward pass, for each replica's own words. Drop max_norm or shard=."
            )


def _size(module: nn.Module) -> int:
    return sum(local_shape(parameter).numel() for parameter in module.parameters())


def _blocks(module: nn.Module, most: int) -> Iterator[nn.Module]:
    """The members of lists of layers. Those larger than `most` are searched for lists in turn."""
    for child in module.children():
        is_block = is_block_of(module, child)
        if is_block:
            yield child
        if not is_block or _size(child) > most:
            yield from _blocks(child, most)


def _slots(module: nn.Module, blocks: set[nn.Module], places: dict[int, int]) -> Iterator[_Slot]:
    """A module may read its children's parameters, so it gathers all but those of blocks."""
    for name, parameter in module._parameters.items():
        if id(parameter) in places:
            yield _Slot(module._parameters, name, places[id(parameter)])
    for child in module.children():
        if child not in blocks:
            yield from _slots(child, blocks, places)


def _dim_to_cut(shape: torch.Size, parts: int) -> int:
    """The first that needs little padding, since rows travel without being rearranged."""
    for dim, length in enumerate(shape):
        if -length % parts * 16 <= length:
            return dim
    return shape.index(max(shape))

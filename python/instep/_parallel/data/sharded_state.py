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
from instep._parallel.calls import Call, wrap_call
from instep._runtime.mesh import Group
from instep._sharding.cutting import keep_share
from instep._sharding.layout import layout_of, layout_or_whole, set_layout

_KINDS = ("optimizer", "parameters")


@dataclass(frozen=True)
class _Slot:
    """Where a module keeps a sharded parameter. A tied one has several."""

    table: dict[str, Any]
    name: str
    place: int


class State(core.ShardedState):
    """The shards of one model. Each of them refers to it."""

    def __init__(
        self, parameters: list[nn.Parameter], dims: list[int], group: Group, keeps_whole: bool
    ) -> None:
        cuts = [(dim, each.shape[dim]) for each, dim in zip(parameters, dims, strict=True)]
        super().__init__(cuts, group.ordinals, keeps_whole)
        self.group = group
        self.shards = parameters
        self._keeps_whole = keeps_whole
        self._tensor_layouts = [layout_of(parameter) for parameter in parameters]
        for parameter, dim in zip(parameters, dims, strict=True):
            keep_share(parameter, dim, group)
            set_layout(parameter, replace(layout_or_whole(parameter), data=group))
            parameter._instep_state = self  # type: ignore[attr-defined]
        core.sync(False)  # Each rank cuts at other offsets, and one that gathers must not differ.

    def reduce(self) -> None:
        """Reduces what passes under `no_sync` have left on each replica."""
        pairs = zip(self.shards, self.take_deferred(self.shards), strict=True)
        grads: dict[Tensor, Tensor] = {shard: grad for shard, grad in pairs if grad is not None}
        if grads:  # Through autograd, for the sake of the parameters' hooks.
            torch.autograd.backward(list(grads), list(grads.values()))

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
            if not needed:
                return call(*args, **kwargs)
            places = sorted({slot.place for slot in needed})
            shards = [self.shards[place] for place in places]
            inputs = [x for x in _tensors_in((args, kwargs)) if x.is_floating_point()]
            wholes = self.enter(name, places, shards, inputs[0] if inputs else None)
            result = None
            try:
                self._install(needed, dict(zip(places, wholes, strict=True)))
                with self._saving_no_parameters():
                    result = call(*args, **kwargs)
                return result
            finally:
                for slot in needed:
                    slot.table[slot.name] = self.shards[slot.place]
                self.leave(_tensors_in(result))

        return call_with_wholes

    def _install(self, slots: list[_Slot], wholes: dict[int, Tensor]) -> None:
        for slot in slots:
            slot.table[slot.name] = wholes[slot.place]
            if layout := self._tensor_layouts[slot.place]:
                set_layout(wholes[slot.place], layout)

    def _saving_no_parameters(self) -> contextlib.AbstractContextManager[None]:
        # Hooks that are there already are ours, or a checkpoint's, which saves nothing. And what a
        # checkpoint recomputes is about to be used.
        if (
            self._keeps_whole
            or not torch.is_grad_enabled()
            or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
            or torch._C._current_graph_task_id() >= 0
        ):
            return contextlib.nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(self.pack, core.SavedTensor.unpack)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A model with sharded state cannot be copied or pickled. Use instep.save or "
            "instep.full_state_dict, or copy it before parallelize and parallelize each copy."
        )


def check_kind(caller: str, kind: str | None) -> None:
    if kind is not None and kind not in _KINDS:
        raise ValueError(
            f'{caller}: shard must be "optimizer", "parameters" or None, not {kind!r}.'
        )


def shard_state(model: nn.Module, group: Group, kind: str) -> list[nn.Parameter]:
    """Turns parameters into shards, in place. Returns those that it leaves whole."""
    keeps_whole = kind == "optimizer"

    def gains(parameter: nn.Parameter) -> bool:
        # A frozen parameter has no optimizer state.
        has_state = parameter.requires_grad or not keeps_whole
        return group.size > 1 and parameter.numel() > 1 and has_state

    # A part of the model may have been sharded on its own.
    parameters = [parameter for parameter in model.parameters() if not states_of([parameter])]
    chosen = [parameter for parameter in parameters if gains(parameter)]
    left_whole = [parameter for parameter in parameters if not gains(parameter)]
    if not chosen:
        return left_whole
    _refuse_writes_in_forward(model)
    blocks = set() if keeps_whole else set(_blocks(model, _size(model) // 2))
    dims = [_dim_to_cut(parameter.shape, group.size) for parameter in chosen]
    state = State(chosen, dims, group, keeps_whole)
    places = {id(parameter): place for place, parameter in enumerate(chosen)}
    # Every module gathers for itself if need be: it may be called alone, or by a checkpoint.
    for name, module in model.named_modules():
        if slots := list(_slots(module, blocks, places)):
            wrap_call(
                module, functools.partial(state.gathering, name or type(model).__name__, slots)
            )
            # A copy would go on calling the original, so let the state refuse.
            module._instep_state = state
    model.register_load_state_dict_post_hook(lambda *_: state.settle())
    state.settle()
    return left_whole


def states_of(parameters: Iterable[Tensor]) -> list[State]:
    found = [getattr(parameter, "_instep_state", None) for parameter in parameters]
    return [state for state in dict.fromkeys(found) if state is not None]


def _tensors_in(structure: Any) -> list[Tensor]:
    """They only time the gathers, so subclasses, which may act when touched, are left alone."""
    return [leaf for leaf in tree_leaves(structure) if type(leaf) is Tensor]


def _refuse_writes_in_forward(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ValueError(
                f"parallelize: {name or 'the model'} has max_norm, which rewrites its weight in "
                "the forward pass, where that is a copy of the shards. Drop max_norm or shard=."
            )


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _blocks(module: nn.Module, most: int) -> Iterator[nn.Module]:
    """The members of lists of layers. Those larger than `most` are searched for lists in turn."""
    for child in module.children():
        is_callable = type(child).forward is not nn.Module.forward
        is_block = is_callable and isinstance(module, nn.ModuleList | nn.Sequential)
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

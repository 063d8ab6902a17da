"""Sequence parallelism: along a run of blocks, each rank holds its own part of the tokens."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from instep._base.native import core
from instep._parallel.calls import Call, wrap_call
from instep._runtime.mesh import Group
from instep._sharding.layout import layout_of

_DIM = -2
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class SequenceSplit:
    """A block's tokens are its first tensor argument, and its result or the first of them."""

    def __init__(self, blocks: list[nn.Module], group: Group) -> None:
        self._first, self._group = blocks[0], group
        blocks[0].register_forward_pre_hook(self._scatter, with_kwargs=True)
        blocks[-1].register_forward_hook(self._gather)
        self._running_blocks = 0
        for block in blocks:
            # Its modules too: sharded state may gather for each, and a checkpoint call one alone.
            for module in block.modules():
                self._sum_gradients_in(module, is_block=module is block)

    def gather_for(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self._gather_input, with_kwargs=True)

    def tokens(self, when_split: core.Tokens) -> Callable[[], core.Tokens]:
        return functools.partial(self._tokens, when_split)

    def __reduce__(self) -> NoReturn:
        # A copy would lose the wrappers that sum its gradients.
        raise TypeError(
            "A sequence-parallel model cannot be copied or pickled. Use instep.save or "
            "instep.full_state_dict, or copy it before parallelize and parallelize each copy."
        )

    def _sum_gradients_in(self, module: nn.Module, is_block: bool) -> None:
        """A whole parameter sees only this rank's tokens here. Its other uses are complete."""
        slots: list[tuple[dict[str, Any], str]] = [
            (owner._parameters, name)
            for owner in module.modules()
            for name, parameter in owner._parameters.items()
            if parameter is not None and not layout_of(parameter)
        ]

        def call_with_copies(call: Call, /, *args: Any, **kwargs: Any) -> Any:
            is_recomputed = torch._C._current_graph_task_id() >= 0
            if not torch.is_grad_enabled() or not (
                is_block or self._running_blocks or is_recomputed
            ):
                return call(*args, **kwargs)
            held = [
                (table, name, table[name]) for table, name in slots if _needs_sum(table.get(name))
            ]
            self._running_blocks += is_block
            try:
                for table, name, parameter in held:
                    table[name] = core.copy_to_region(parameter, self._group.ordinals)
                    table[name]._instep_is_summed = True
                return call(*args, **kwargs)
            finally:
                self._running_blocks -= is_block
                for table, name, parameter in held:
                    table[name] = parameter

        if slots:
            wrap_call(module, lambda call: functools.partial(call_with_copies, call))

    def _tokens(self, when_split: core.Tokens) -> core.Tokens:
        return when_split if self._is_on() else core.Tokens.ALL

    def _is_on(self) -> bool:
        """Inference keeps no activations, and generates one token at a time, so it is not split."""
        return self._first.training or torch.is_grad_enabled()

    def _scatter(self, _module: nn.Module, args: Any, kwargs: Any) -> _Arguments | None:
        if not self._is_on():
            return None

        def own_part(x: Tensor) -> Tensor:
            if x.size(_DIM) % self._group.size:
                raise ValueError(
                    f"sequence_parallel: {x.size(_DIM)} tokens do not divide among "
                    f"{self._group.size} replicas. Pad sequences to a multiple of "
                    f"{self._group.size}."
                )
            core.draw_apart(True, self._group.ordinals)
            return core.scatter_to_region(x, _DIM, self._group.ordinals)

        return _with_tokens(own_part, args, kwargs)

    def _gather_input(self, _module: nn.Module, args: Any, kwargs: Any) -> _Arguments | None:
        if not self._is_on():
            return None
        ordinals = self._group.ordinals
        return _with_tokens(lambda x: core.all_gather([x], _DIM, ordinals)[0], args, kwargs)

    def _gather(self, _module: nn.Module, _args: Any, output: Any) -> Any:
        if not self._is_on():
            return None
        core.draw_apart(False, self._group.ordinals)
        if isinstance(output, Tensor):
            return core.gather_from_region(output, _DIM, self._group.ordinals)
        return (core.gather_from_region(output[0], _DIM, self._group.ordinals), *output[1:])


def _needs_sum(parameter: Tensor | None) -> bool:
    """A shard on the data axis waits for the module that gathers it."""
    if parameter is None or not parameter.requires_grad:
        return False
    return not layout_of(parameter) and not hasattr(parameter, "_instep_is_summed")


def _with_tokens(change: Callable[[Tensor], Tensor], args: Any, kwargs: Any) -> _Arguments:
    for i, value in enumerate(args):
        if isinstance(value, Tensor):
            return (*args[:i], change(value), *args[i + 1 :]), kwargs
    for name, value in kwargs.items():
        if isinstance(value, Tensor):
            return args, {**kwargs, name: change(value)}
    raise TypeError("sequence_parallel: a block was called with no tensor. Pass its tokens first.")

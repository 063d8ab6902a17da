"""Sequence parallelism: along a run of blocks, each rank holds its own part of the tokens."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from instep._mesh import Group
from instep._native import core

_DIM = -2
_Call = tuple[tuple[Any, ...], dict[str, Any]]


class SequenceSplit:
    """A block's tokens are its first tensor argument, and its result or the first of them."""

    def __init__(self, blocks: list[nn.Module], group: Group) -> None:
        self._first, self._group = blocks[0], group
        blocks[0].register_forward_pre_hook(self._scatter, with_kwargs=True)
        blocks[-1].register_forward_hook(self._gather)

    def gather_for(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self._gather_input, with_kwargs=True)

    def tokens(self, when_split: core.Tokens) -> Callable[[], core.Tokens]:
        return functools.partial(self._tokens, when_split)

    def __reduce__(self) -> NoReturn:
        # A copy would lose the hooks that sum its gradients.
        raise TypeError(
            "A sequence-parallel model cannot be copied or pickled. Use instep.save or "
            "instep.full_state_dict, or copy it before parallelize and parallelize each copy."
        )

    def _tokens(self, when_split: core.Tokens) -> core.Tokens:
        return when_split if self._is_on() else core.Tokens.ALL

    def _is_on(self) -> bool:
        """Inference keeps no activations, and generates one token at a time, so it is not split."""
        return self._first.training or torch.is_grad_enabled()

    def _scatter(self, _module: nn.Module, args: Any, kwargs: Any) -> _Call | None:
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

    def _gather_input(self, _module: nn.Module, args: Any, kwargs: Any) -> _Call | None:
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


def _with_tokens(change: Callable[[Tensor], Tensor], args: Any, kwargs: Any) -> _Call:
    for i, value in enumerate(args):
        if isinstance(value, Tensor):
            return (*args[:i], change(value), *args[i + 1 :]), kwargs
    for name, value in kwargs.items():
        if isinstance(value, Tensor):
            return args, {**kwargs, name: change(value)}
    raise TypeError("sequence_parallel: a block was called with no tensor. Pass its tokens first.")

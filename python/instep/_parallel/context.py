"""Divides each sequence's tokens among a context group.

A block's input becomes a split activation, which has the whole shape, and the ops that follow keep
it so. One that mixes tokens in a way that has no rule joins them, and is right too.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from instep._base.native import core
from instep._base.trees import leaves_of, map_leaves
from instep._parallel.axes import Axes
from instep._parallel.blocks import stacks_of
from instep._parallel.calls import AroundForward, outside_dynamo
from instep._parallel.lending import can_be_lent_weights, lending, with_scaled_gradient
from instep._parallel.models import note_inputs
from instep._parallel.tensor.experts import is_experts
from instep._parallel.tensor.layers import Column, Row, is_linear
from instep._parallel.tensor.reseeding import agree_if_seeded
from instep._runtime.mesh import Group, sizes_that_divide
from instep._sharding.layout import layout_of, set_layout
from instep._sharding.shard import Shard, as_shard


class SequenceDivider:
    """Making one checks the model, and changes nothing."""

    def __init__(self, model: nn.Module, axes: Axes) -> None:
        self._model, self._axes = model, axes
        self._blocks = [block for stack in stacks_of(model).values() for block in stack.children()]
        if not self._blocks:
            raise ValueError(
                "parallelize divides a sequence as it enters a block, and this "
                f"{type(model).__name__} has no ModuleList or Sequential of them. Add one, or give "
                'the replicas of "context" to "data".'
            )
        config = getattr(model, "config", None)
        heads, ways = (
            getattr(config, "num_attention_heads", 0),
            axes.context.size * axes.tensor.size,
        )
        if isinstance(heads, int) and heads % ways:
            raise ValueError(
                f"parallelize: attention divides its {heads} heads along both context and tensor, "
                f"which have {ways} replicas together. Make that one of {sizes_that_divide(heads)}."
            )

    def install(self) -> None:
        """After the layers have been split along the other axes."""
        model, group = self._model, self._axes.context
        for block in self._blocks:
            block.register_forward_pre_hook(functools.partial(_divide, group), with_kwargs=True)
        for name, module in model.named_modules():
            is_split = isinstance(vars(module).get("forward"), Column | Row)
            if (
                is_split
                or is_experts(module)
                or (is_linear(module) and "weight" in module._parameters)
            ):
                _OnOwnTokens(module, group).install()
            # Lightning's module, say, is not always what is called.
            if name.count(".") < 2 and not set(self._blocks).isdisjoint(_below(module)):
                agree = functools.partial(agree_if_seeded, self._axes.peers)
                module.register_forward_pre_hook(agree, prepend=True)
                module.register_forward_pre_hook(note_inputs, with_kwargs=True, prepend=True)
                module.register_forward_hook(_join_unless_training)


def _below(module: nn.Module) -> list[nn.Module]:
    return list(module.modules())[1:]


def _divide(group: Group, _block: nn.Module, args: Any, kwargs: Any) -> Any:
    x = args[0] if args else kwargs.get("hidden_states")
    if type(x) is not Tensor or x.dim() != 3 or not x.is_floating_point() or not x.is_xla:  # type: ignore[attr-defined]
        return None
    divided = outside_dynamo(_divided)(x, group)
    return ((divided, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": divided})


def _divided(x: Tensor, group: Group) -> Tensor:
    return core.divided_by_tokens(x, group.ordinals)


def _join_unless_training(module: nn.Module, _args: Any, output: Any) -> None:
    """So that one replica can read an evaluation's results alone."""
    if not (module.training and torch.is_grad_enabled()):
        for x in leaves_of(output):
            if isinstance(x, Tensor):
                core.join_parts(x)


@dataclass
class _OnOwnTokens(AroundForward):
    """For a layer that treats each token alone. Its weights' gradients are left as parts."""

    group: Group

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        share = core.TokenShare.of(args[0]) if args and type(args[0]) is Tensor else None
        if share is None or not can_be_lent_weights(self.module):
            return self.forward(*args, **kwargs)
        table = self.module._parameters
        loans = [(table, name, self._lent(x)) for name, x in table.items() if x is not None]
        rest, kwargs = map_leaves((args[1:], kwargs), Tensor, share.take)
        with lending(loans):
            return share.show(self.forward(_own_tokens(args[0], share), *rest, **kwargs))

    def _lent(self, weight: Tensor) -> Tensor:
        """The group's mean of these is their sum. Of a whole gradient, it is that gradient."""
        scaled = with_scaled_gradient(weight, self.group.size)
        if layout := layout_of(weight):
            (as_shard if isinstance(weight, Shard) else set_layout)(scaled, layout)
        return scaled


def _own_tokens(x: Tensor, share: core.TokenShare) -> Tensor:
    """Layers that read one tensor get one part, and so share a tensor group's sum of gradients."""
    if x.is_leaf or not torch.is_grad_enabled():
        return share.take(x)
    version, part = vars(x).get("_instep_own_tokens", (None, None))
    if version != x._version:
        part = share.take(x)
        vars(x)["_instep_own_tokens"] = x._version, part
    return part  # type: ignore[no-any-return]

"""Applies a plan to a model."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from instep._base.native import core
from instep._base.trees import leaves_of
from instep._parallel.models import note_inputs
from instep._parallel.tensor.experts import Experts, can_split_experts, hidden_features
from instep._parallel.tensor.layers import (
    Column,
    CustomEmbedding,
    Embedding,
    Head,
    Row,
    SplitLayer,
    check_divides,
    is_linear,
    output_dim,
)
from instep._parallel.tensor.plans import is_lora, styles_of
from instep._parallel.tensor.reseeding import agree_if_seeded
from instep._runtime.mesh import Group
from instep._sharding.cutting import Parts, sizes_of
from instep._sharding.layout import layout_of

# What attention modules call their sizes. After "column_local", these become this rank's.
_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "heads", "num_attention_heads")
_SHARED_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads")
_WIDTHS = ("split_size", "all_head_size")
_HEAD_SIZES = ("head_dim", "head_size", "head_width", "attention_head_size")


class Splitter:
    """Making one checks the plan, and changes nothing."""

    def __init__(
        self, model: nn.Module, group: Group, plan: Mapping[str, str] | None, by_sequence: bool
    ) -> None:
        self._model, self._group = model, group
        self._modules = dict(model.named_modules())
        self._styles = styles_of(model, plan) if plan is not None or group.size > 1 else {}
        self._by_sequence = by_sequence and group.size > 1
        self._layers = {
            name: self._layer(name, style)
            for name, style in self._styles.items()
            if style not in ("block", "whole_sequence")
        }
        self._layer_of = {layer.module: layer for layer in self._layers.values()}
        self._local_attentions = [name for name in self._modules if self._check_heads(name)]
        self._check_features()
        self._check_ties()
        self._check_own_layers()
        if group.size > 1 and not self._layers and not any(map(layout_of, model.parameters())):
            raise ValueError(
                f"parallelize has no plan for a {type(model).__name__}, so the tensor axis would "
                'split nothing. Pass one, such as plan={"*.up": "column", "*.down": "row"}.'
            )
        if self._by_sequence and not self._named("block"):
            raise ValueError(
                "sequence_parallel needs to know the model's blocks. Add them to the plan, "
                'as in {"layers.*": "block"}.'
            )

    def split(self) -> None:
        for layer in self._layers.values():
            layer.install()
        for name in self._local_attentions:
            module = self._modules[name]
            for size, value in _sizes(module, _HEAD_COUNTS + _SHARED_HEAD_COUNTS + _WIDTHS).items():
                setattr(module, size, value // self._group.size)
        if self._by_sequence:
            self._split_sequence()
        if any(isinstance(each, Column) and each.is_local for each in self._layers.values()):
            for module in filter(is_lora, self._modules.values()):
                _steer_adapter_dropout(module)
        # Lightning's module, say, is not always what is called.
        for name, module in self._modules.items():
            if name.count(".") < 2 and any(map(layout_of, module.parameters())):
                module.register_forward_pre_hook(functools.partial(agree_if_seeded, self._group))
                if not isinstance(module.forward, Row):  # Its input may be a part.
                    module.register_forward_pre_hook(note_inputs, with_kwargs=True)
        # A pass that raised half way must not leave the ranks drawing apart.
        self._model.register_forward_hook(
            functools.partial(_draw_alike, self._group), always_call=True
        )
        self._model.register_forward_hook(_join_outputs)

    def _layer(self, name: str, style: str) -> SplitLayer:
        module: Any = self._modules[name]
        if style == "experts":
            if not can_split_experts(module):
                raise TypeError(
                    f'parallelize: {name} is a {type(module).__name__}, but the style "experts" '
                    "needs one of Transformers' modules of experts, which treats each hidden "
                    "feature alone and has no norm. Pass a plan without it."
                )
            return Experts(module, self._group, is_local=False)
        if style == "vocabulary" and isinstance(module, nn.Embedding):
            if module.max_norm is not None or module.scale_grad_by_freq or module.sparse:
                raise ValueError(
                    f"parallelize cannot split {name}, which uses max_norm, scale_grad_by_freq or "
                    "sparse. Turn that off, or leave it out of the plan."
                )
            is_plain = type(module).forward is nn.Embedding.forward
            return (Embedding if is_plain else CustomEmbedding)(module, self._group)
        if is_linear(module) and "weight" not in module._parameters:
            raise TypeError(
                f"parallelize: the weight of {name} is computed from other parameters, as by "
                "pruning or weight_norm. Apply that after parallelize."
            )
        if not is_linear(module):
            raise TypeError(
                f"parallelize: {name} is a {type(module).__name__}, but the style {style!r} needs "
                'a plain Linear, or for "vocabulary" an Embedding. Pass a plan without it.'
            )
        if isinstance(self._modules[name.rpartition(".")[0]], nn.MultiheadAttention):
            raise TypeError(
                f"parallelize cannot split {name}, since MultiheadAttention reads its weight and "
                "never calls it. Leave it out of the plan."
            )
        if style.startswith("row"):
            return Row(module, self._group, is_local=False)
        features = module.weight.size(output_dim(module))
        if style == "vocabulary":
            return Head(module, self._group, is_local=False, features=features, gathers=True)
        parts = _parts_in(style)
        if sum(sizes_of(parts, features)) != features:
            wanted = f"{parts} equal" if isinstance(parts, int) else "those proportions of"
            raise ValueError(f"plan: {name} has {features} outputs, not {wanted} projections.")
        is_local, gathers = style.startswith("column_local"), style == "column_gather"
        return Column(
            module, self._group, is_local, features=features, parts=parts, gathers=gathers
        )

    def _check_heads(self, name: str) -> bool:
        """Whether this module is an attention that sees this rank's heads alone."""
        module = self._modules[name]
        projections = [
            self._layers.get(f"{name}.{child}{'.base_layer' * is_lora(layer)}".lstrip("."))
            for child, layer in module.named_children()
            if is_linear(layer) or is_lora(layer)
        ]
        columns = [each for each in projections if isinstance(each, Column) and not each.gathers]
        if not columns:
            return False
        is_local = columns[0].is_local
        if not is_local:  # Phi-3 makes its output's layer first.
            projections = [each for each in projections if not isinstance(each, Row)]
        if projections[0] is not columns[0]:
            return False
        counts = list(_sizes(module, _HEAD_COUNTS + _SHARED_HEAD_COUNTS).values())
        for size in _sizes(module, _HEAD_SIZES).values():
            widths = [x for column in columns for x in sizes_of(column.parts, column.features)]
            counts += [width // size for width in widths if width % size == 0]
            for layer in map(self._layer_of.get, module.modules()):
                if isinstance(layer, Column):
                    layer.head_size = size
        # Too few key/value heads are copied, except for code that sees its own features alone.
        for count in sorted(counts)[0 if is_local else -1 :]:
            unit = "heads" if count == max(counts) else "key/value heads"
            check_divides(f"parallelize: {name or 'the model'}", count, unit, self._group)
        return bool(counts) and is_local

    def _check_features(self) -> None:
        for name, layer in self._layers.items():
            what = f"parallelize: {name}"
            if isinstance(layer, Row):
                features = layer.module.weight.size(1 - output_dim(layer.module))
                check_divides(what, features, "input features", self._group)
            elif isinstance(layer, Column) and not layer.gathers:
                # What is gathered on its own may be padded.
                may_pad = not layer.is_local and (
                    layer.parts == 1 or isinstance(layer.parts, tuple)
                )
                for features in sizes_of(layer.parts, layer.features):
                    if not (may_pad and layer.cuts_a_head(features)):
                        check_divides(what, features, "output features", self._group)
            elif isinstance(layer, Experts):
                check_divides(what, hidden_features(layer.module), "hidden features", self._group)

    def _check_ties(self) -> None:
        cuts: dict[int, dict[str, tuple[int, Parts] | None]] = defaultdict(dict)
        for name, module in self._modules.items():
            if (weight := module._parameters.get("weight")) is not None:
                layer = self._layers.get(name)
                dim = output_dim(module) ^ isinstance(layer, Row)
                cuts[id(weight)][name] = (dim, getattr(layer, "parts", 1)) if layer else None
        for holders in cuts.values():
            if len(set(holders.values())) > 1:
                raise ValueError(
                    f"plan: {' and '.join(holders)} share a weight, but would split it "
                    "differently. Give them the same style."
                )

    def _check_own_layers(self) -> None:
        """Those of instep.nn, which came split."""
        for name, module in self._modules.items():
            if not isinstance(layer := module.forward, SplitLayer):
                continue
            if name in self._layers:
                raise ValueError(f"plan: {name} is already split. Leave it out of the plan.")
            if layer.group != self._group:
                raise ValueError(
                    f"parallelize: {name} is split over replicas {list(layer.group.ordinals)}, "
                    'which are not the tensor axis. Build it with group=mesh["tensor"].'
                )

    def _named(self, style: str) -> list[str]:
        return [name for name in self._modules if self._styles.get(name) == style]

    def _split_sequence(self) -> None:
        blocks = {name: self._modules[name] for name in self._named("block")}
        for block in blocks.values():
            for module in block.modules():
                if isinstance(module.forward, SplitLayer):
                    module.forward.divides_tokens = True
        last_of_stacks = {name.rpartition(".")[0]: block for name, block in blocks.items()}
        for block in last_of_stacks.values():
            block.register_forward_hook(_join_outputs)


def join_gradients_of(parameters: Iterable[Tensor]) -> None:
    """A whole parameter's may arrive split, and one replica must be able to read it alone."""
    for parameter in parameters:
        if parameter.requires_grad and not layout_of(parameter):
            parameter.register_post_accumulate_grad_hook(_join_gradient)


def _join_gradient(parameter: Tensor) -> None:
    if parameter.grad is not None:
        core.join_parts(parameter.grad)


def _parts_in(style: str) -> Parts:
    numbers = tuple(map(int, (style.partition(":")[2] or "1").split(",")))
    if len(numbers) == 1:
        return numbers[0]
    return len(numbers) if len(set(numbers)) == 1 else numbers


def _sizes(module: nn.Module, names: tuple[str, ...]) -> dict[str, int]:
    return {name: value for name in names if type(value := vars(module).get(name)) is int}


def _join_outputs(_module: nn.Module, _args: Any, output: Any) -> None:
    core.join_outputs([x for x in leaves_of(output) if isinstance(x, Tensor)])


def _draw_alike(group: Group, *_hook_arguments: Any) -> None:
    core.draw_apart(False, group.ordinals)


def _steer_adapter_dropout(lora: Any) -> None:
    """It runs after the base layer, but on that layer's input."""
    if isinstance(base := lora.base_layer.forward, Column | Row):
        for dropout in lora.lora_dropout.values():
            dropout.register_forward_pre_hook(functools.partial(_draw_for_input, base))


def _draw_for_input(layer: Column | Row, _module: nn.Module, args: Any) -> None:
    is_a_part = isinstance(layer, Row) and not layer.is_whole(args[0])
    core.draw_apart(is_a_part, layer.group.ordinals)

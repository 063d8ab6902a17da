"""The plan that a Transformers model brings with it, in Instep's styles.

A split layer's output stands for the whole, so a style decides what a step costs and never what it
computes. That is why Transformers' styles for norms and the like need no counterpart.
"""

import contextlib
import fnmatch
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from instep._parallel.tensor.experts import is_experts

WHOLE = "whole"

# One that is not here is passed on as it is, and its layer stays whole with a warning.
_STYLES = {
    "colwise": "column",
    "unit_colwise": "column",
    "packed_colwise": "column:2",
    "colwise_gather_output": "column_gather",
    "colwise_rep": "column_gather",
    "rowwise": "row",
    "unit_rowwise": "row",
    "rowwise_split_input": "row",
    "rowwise_rep": "row",
    "embedding_rowwise": "vocabulary",
    "moe_tp_experts": "experts",
    "replicate": WHOLE,
    "replicated_with_grad_allreduce": WHOLE,
    "mla_kv_a_proj": WHOLE,
    "local_params": WHOLE,
    "sequence_parallel": WHOLE,
}

# For families whose configs have no plan. By a module's class: the styles of its descendants.
_FAMILIES = {
    "GPT2Block": {
        "attn.c_attn": "column:3",
        "attn.c_proj": "row",
        "mlp.c_fc": "column",
        "mlp.c_proj": "row",
    },
    "BertEmbeddings": {"word_embeddings": "vocabulary"},
    "BertLayer": {
        "attention.self.query": "column",
        "attention.self.key": "column",
        "attention.self.value": "column",
        "attention.output.dense": "row",
        "intermediate.dense": "column",
        "output.dense": "row",
    },
    "T5Attention": {"q": "column", "k": "column", "v": "column", "o": "row"},
    "T5DenseActDense": {"wi": "column", "wo": "row"},
    "T5DenseGatedActDense": {"wi_0": "column", "wi_1": "column", "wo": "row"},
    "ViTLayer": {
        "attention.[qkv]_proj": "column",
        "attention.o_proj": "row",
        "mlp.fc1": "column",
        "mlp.fc2": "row",
    },
}


def own_styles(model: nn.Module) -> dict[str, str]:
    """By module name. It is empty for a model that has no plan for its blocks."""
    styles: dict[nn.Module, str] = {}
    for owner in model.modules():  # The outermost first, since it may overrule the others.
        for module, style in _planned_by(owner):
            styles.setdefault(module, style)
    planned = {x for x, style in styles.items() if style in ("column", "row", "experts")}
    if not planned:
        return {}
    for owner in model.modules():
        if planned.isdisjoint(owner.modules()):
            continue
        if "GradientCheckpointingLayer" in _classes_of(owner):
            styles.setdefault(owner, "block")
        elif "PreTrainedModel" in _classes_of(owner):
            styles |= {x: "vocabulary" for x in _vocabularies(owner) if styles.get(x) != WHOLE}
        styles |= dict(_columns_before_a_row(owner, styles))
    return {name: styles[x] for name, x in model.named_modules() if styles.get(x, WHOLE) != WHOLE}


def _planned_by(owner: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    classes = _classes_of(owner)
    plan = {path: style for kind in classes for path, style in _FAMILIES.get(kind, {}).items()}
    plan |= {path: _STYLES.get(style, style) for path, style in _transformers_plan(owner).items()}
    for path, style in plan.items():
        yield from ((module, style) for module in _found_at(owner, path))
    if is_experts(owner):  # Transformers divides them among the replicas, and has no style.
        yield owner, "experts"


def _transformers_plan(owner: Any) -> Mapping[str, str]:
    classes = _classes_of(owner)
    if "PreTrainedModel" in classes:
        # The model's own includes its config's, and whatever the user has set as `tp_plan`.
        return getattr(owner, "_tp_plan", None) or {}
    if "GradientCheckpointingLayer" not in classes:
        return {}
    # A block may be part of a model that is not Transformers'.
    config = next((x.config for x in owner.modules() if "config" in vars(x)), None)
    plan = getattr(config, "base_model_tp_plan", None) or {}
    return {x.removeprefix("layers.*."): plan[x] for x in plan if x.startswith("layers.*.")}


def _classes_of(module: nn.Module) -> list[str]:
    """By name, so that Transformers is never imported for a model that does not use it."""
    return [x.__name__ for x in type(module).__mro__ if x.__module__.startswith("transformers.")]


def _found_at(owner: nn.Module, path: str) -> list[nn.Module]:
    found = [owner]
    for part in path.split("."):
        children = (pair for module in found for pair in module.named_children())
        found = [child for name, child in children if fnmatch.fnmatchcase(name, part)]
    return found


def _vocabularies(model: Any) -> Iterator[nn.Module]:
    """Its head keeps its logits split, which Transformers' style for it would gather."""
    with contextlib.suppress(NotImplementedError, AttributeError):
        table = model.get_input_embeddings()
        if any(isinstance(each, nn.Embedding) for each in table.modules()):
            yield table
    with contextlib.suppress(NotImplementedError, AttributeError):
        if isinstance(head := model.get_output_embeddings(), nn.Module):
            yield head


def _columns_before_a_row(
    parent: nn.Module, styles: Mapping[nn.Module, str]
) -> Iterator[tuple[nn.Module, str]]:
    """Transformers gathers those that its code slices, or norms as a whole. Instep need not."""
    if not any(styles.get(child) == "row" for child in parent.children()):
        return
    for name, child in parent.named_children():
        if styles.get(child) in ("column", "column_gather"):
            yield child, "column" + _projections_in(name, child, getattr(parent, "config", None))


def _projections_in(name: str, layer: nn.Module, config: Any) -> str:
    features = getattr(layer, "out_features", 1)
    if name == "gate_up_proj" and features % 2 == 0:
        return ":2"
    heads = getattr(config, "num_attention_heads", None)
    shared = getattr(config, "num_key_value_heads", None)
    if name == "qkv_proj" and heads and shared and features % (heads + 2 * shared) == 0:
        return f":{heads},{shared},{shared}"
    return ""

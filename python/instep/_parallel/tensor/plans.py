"""Plans: which modules of a model are split along the tensor axis, and how."""

import difflib
import fnmatch
import re
from collections.abc import Iterator, Mapping

from torch import nn

from instep._parallel.tensor.layers import is_linear

_STYLE = re.compile(
    r"column(_local)?(:[1-9]\d*)?|column_gather|row|row_scatter|vocabulary|block|whole_sequence"
)

# By a module's class: the styles of that module ("") and of its descendants.
_FAMILIES = {
    "GPT2Model": {"wte": "vocabulary"},
    "GPT2Block": {
        "": "block",
        "attn.c_attn": "column:3",
        "attn.c_proj": "row",
        "mlp.c_fc": "column",
        "mlp.c_proj": "row",
    },
    "LlamaModel": {"embed_tokens": "vocabulary"},
    "LlamaDecoderLayer": {
        "": "block",
        "self_attn.q_proj": "column",
        "self_attn.k_proj": "column",
        "self_attn.v_proj": "column",
        "self_attn.o_proj": "row",
        "mlp.gate_proj": "column",
        "mlp.up_proj": "column",
        "mlp.down_proj": "row",
    },
    "LlamaForCausalLM": {"lm_head": "vocabulary"},
    "GPT2LMHeadModel": {"lm_head": "vocabulary"},
    "BertEmbeddings": {"word_embeddings": "vocabulary"},
    "BertLayer": {
        "": "block",
        "attention.self.query": "column",
        "attention.self.key": "column",
        "attention.self.value": "column",
        "attention.output.dense": "row",
        "intermediate.dense": "column",
        "output.dense": "row",
    },
    "BertLMPredictionHead": {"decoder": "vocabulary"},
}


def styles_of(model: nn.Module, plan: Mapping[str, str] | None) -> dict[str, str]:
    """By module name, with adapters and tied layers following the layers that they belong to."""
    modules = dict(model.named_modules())
    chosen = _known_styles(modules) if plan is None else _planned_styles(modules, plan)
    styles = dict(pair for name in chosen for pair in _unwrap(modules, name, chosen[name]))
    tables = {
        id(getattr(modules[name], "weight", name))
        for name, style in styles.items()
        if style == "vocabulary"
    }
    for name, module in modules.items():
        if id(module._parameters.get("weight")) in tables:
            styles.setdefault(name, "vocabulary")
    return styles


def is_lora(module: nn.Module) -> bool:
    return hasattr(module, "lora_A") and hasattr(module, "base_layer")


def _known_styles(modules: dict[str, nn.Module]) -> dict[str, str]:
    return {
        f"{name}.{path}".strip("."): style
        for name, module in modules.items()
        for kind in type(module).__mro__
        if kind.__module__.startswith("transformers.")
        for path, style in _FAMILIES.get(kind.__name__, {}).items()
    }


def _planned_styles(modules: dict[str, nn.Module], plan: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(plan, Mapping):
        raise TypeError(f'plan must be like {{"*.up": "column"}}, not {plan!r:.80}.')
    styles: dict[str, str] = {}
    for pattern, style in plan.items():
        if not isinstance(style, str) or not _STYLE.fullmatch(style):
            raise ValueError(
                f'plan: {style!r} is not a style. Use "column", "column:N" for N fused '
                'projections, "column_gather", "column_local", "row", "vocabulary" or "block".'
            )
        names = [name for name in modules if _matches(name, pattern)]
        if not names:
            near = difflib.get_close_matches(pattern, modules, n=3, cutoff=0)
            raise ValueError(f"plan: {pattern!r} matches no module. The nearest names are {near}.")
        for name in names:
            if styles.setdefault(name, style) != style:
                raise ValueError(f"plan: {name} is both {styles[name]!r} and {style!r}. Keep one.")
    return styles


def _matches(name: str, pattern: str) -> bool:
    """Part by part, against the end of the name."""
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) >= len(wanted) and all(
        map(fnmatch.fnmatchcase, parts[-len(wanted) :], wanted)
    )


def _unwrap(modules: dict[str, nn.Module], name: str, style: str) -> Iterator[tuple[str, str]]:
    """Passes a style down to the layers inside one of PEFT's wrappers."""
    module = modules[name]
    if is_lora(module):
        if getattr(module, "lora_variant", None):
            raise ValueError(
                f"parallelize: {name} has a variant of LoRA, such as DoRA, that cannot be split "
                "along the tensor axis. Use plain LoRA, or Mesh(data=N)."
            )
        yield f"{name}.base_layer", style
        # Of the two factors, only the one on the base's split side is split.
        factor = "lora_A" if style.startswith("row") else "lora_B"
        for adapter, layer in getattr(module, factor).items():
            if is_linear(layer):
                yield f"{name}.{factor}.{adapter}", style
    elif hasattr(module, "modules_to_save") and hasattr(module, "original_module"):
        yield f"{name}.original_module", style
        for adapter, _ in modules[f"{name}.modules_to_save"].named_children():
            yield f"{name}.modules_to_save.{adapter}", style
    else:
        yield name, style

"""Plans: which modules of a model are split along the tensor axis, and how."""

import difflib
import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from torch import nn

from instep._base.user_code import warn_at_users_line
from instep._parallel.tensor.experts import can_split_experts
from instep._parallel.tensor.layers import is_linear
from instep._parallel.tensor.model_plans import own_styles

_STYLE = re.compile(
    r"column(_local)?(:[1-9]\d*(,[1-9]\d*)*)?|column_gather|row|row_scatter|vocabulary|experts"
    r"|block|whole_sequence"
)


def styles_of(model: nn.Module, plan: Mapping[str, str] | None) -> dict[str, str]:
    """By module name, with adapters and tied layers following the layers that they belong to."""
    modules = dict(model.named_modules())
    chosen = own_styles(model) if plan is None else _planned_styles(modules, plan)
    styles = dict(pair for name in chosen for pair in _unwrap(modules, name, chosen[name]))
    for holders in _holders_of_weights(modules):
        if any(styles.get(name) == "vocabulary" for name in holders):
            styles = dict.fromkeys(holders, "vocabulary") | styles
    return _those_that_split(modules, styles) if plan is None else styles


def take_style(
    model: nn.Module, plan: Mapping[str, str] | None, style: str
) -> tuple[list[nn.Module], Mapping[str, str] | None]:
    """The modules of a style that is for another axis, and the rest of the plan, if any."""
    if not isinstance(plan, Mapping) or style not in plan.values():
        return [], plan
    modules = dict(model.named_modules())
    names = (name for x in plan if plan[x] == style for name in _named_by(x, modules))
    return [modules[name] for name in names], {x: plan[x] for x in plan if plan[x] != style} or None


def is_lora(module: nn.Module) -> bool:
    return hasattr(module, "lora_A") and hasattr(module, "base_layer")


def _holders_of_weights(modules: dict[str, nn.Module]) -> Iterable[list[str]]:
    holders = defaultdict(list)
    for name, module in modules.items():
        if (weight := module._parameters.get("weight")) is not None:
            holders[id(weight)].append(name)
    return holders.values()


def _those_that_split(modules: dict[str, nn.Module], styles: dict[str, str]) -> dict[str, str]:
    """The user did not write a model's own plan, so what it asks in vain stays whole."""
    kept = {
        name: style
        for name, style in styles.items()
        if style == "block" or (_STYLE.fullmatch(style) and _can_split(modules[name], style))
    }
    for name, module in modules.items():
        if is_lora(module) and kept.get(f"{name}.base_layer") == "experts":
            del kept[f"{name}.base_layer"]  # PEFT rewrites their parameters at each call.
    for holders in _holders_of_weights(modules):
        if len({kept.get(name) for name in holders}) > 1:
            kept = {name: style for name, style in kept.items() if name not in holders}
    if left := [name for name in styles if name not in kept]:
        kinds = {re.sub(r"\.\d+\b", ".*", x): type(modules[x]).__name__ for x in left}
        warn_at_users_line(
            "parallelize cannot split these layers as the model's plan asks, so every replica "
            f"holds them whole: {', '.join(f'{name} ({kind})' for name, kind in kinds.items())}. "
            "The results are the same. To save their memory, use a data axis with shard=."
        )
    return kept


def _can_split(module: nn.Module, style: str) -> bool:
    if style == "experts":
        return can_split_experts(module)
    return is_linear(module) or (style == "vocabulary" and isinstance(module, nn.Embedding))


def _planned_styles(modules: dict[str, nn.Module], plan: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(plan, Mapping):
        raise TypeError(f'plan must be like {{"*.up": "column"}}, not {plan!r:.80}.')
    styles: dict[str, str] = {}
    for pattern, style in plan.items():
        if not isinstance(style, str) or not _STYLE.fullmatch(style):
            raise ValueError(
                f'plan: {style!r} is not a style. Use "column", "column:N" for N fused '
                'projections, "column:4,1,1" for unequal ones, "column_gather", "column_local", '
                '"row", "vocabulary", "experts" or "block".'
            )
        for name in _named_by(pattern, modules):
            if styles.setdefault(name, style) != style:
                raise ValueError(f"plan: {name} is both {styles[name]!r} and {style!r}. Keep one.")
    return styles


def _named_by(pattern: str, modules: dict[str, nn.Module]) -> list[str]:
    names = [name for name in modules if _matches(name, pattern)]
    if not names:
        near = difflib.get_close_matches(pattern, modules, n=3, cutoff=0)
        raise ValueError(f"plan: {pattern!r} matches no module. The nearest names are {near}.")
    return names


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

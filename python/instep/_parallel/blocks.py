"""Finds the list of like layers that makes up most of a model."""

import math

from torch import nn

from instep._sharding.layout import layout_or_whole


def main_stack(model: nn.Module) -> tuple[str, list[nn.Module]]:
    """Its name and its members. A list that only wraps one large member counts for little."""
    stacks = {name: list(each._modules.values()) for name, each in stacks_of(model).items()}

    def divisible_size(name: str) -> int:
        sizes = list(map(_size, stacks[name]))  # type: ignore[arg-type]
        return sum(sizes) - max(sizes)

    name = max(stacks, key=divisible_size, default="")
    return name, stacks.get(name, [])  # type: ignore[return-value]


def stacks_of(model: nn.Module) -> dict[str, nn.Module]:
    """The lists whose members can be called."""
    return {
        name: module
        for name, module in model.named_modules()
        if module._modules and all(is_block_of(module, x) for x in module._modules.values())
    }


def is_block_of(parent: nn.Module, child: nn.Module | None) -> bool:
    """Whether it is a member of a list of layers, and can be called."""
    return (
        isinstance(parent, nn.ModuleList | nn.Sequential)
        and child is not None
        and type(child).forward is not nn.Module.forward
    )


def _size(module: nn.Module) -> int:
    return sum(math.prod(layout_or_whole(x).whole_shape) for x in module.parameters())

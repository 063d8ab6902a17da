"""Finds modules within a model."""

from torch import nn


def modules_down_to(model: nn.Module, name: str) -> list[nn.Module]:
    """The model, each module on the way to the one of that name, and that one."""
    path = name.split(".") if name else []
    return [model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]

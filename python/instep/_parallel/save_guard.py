"""Keeps `save_pretrained` from writing one replica's shards as if they were the model."""

import functools
from typing import Any

from torch import nn

from instep._sharding.layout import layout_of


def guard_save_pretrained(model: nn.Module) -> None:
    for module in model.modules():
        can_save = hasattr(type(module), "save_pretrained")
        if can_save and any(layout_of(parameter) for parameter in module.parameters()):
            vars(module)["save_pretrained"] = functools.partial(_save_whole, module)


def _save_whole(module: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("state_dict") is None:
        raise ValueError(
            "save_pretrained would write this replica's shards, which no model can load. Call "
            "weights = instep.full_state_dict(model) on every replica, and pass state_dict=weights."
        )
    return type(module).save_pretrained(module, *args, **kwargs)

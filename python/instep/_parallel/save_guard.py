"""Keeps one replica's shards from passing for the model, on their way to a file or from one."""

import functools
from typing import Any

from torch import nn

from instep._sharding.layout import layout_of
from instep._sharding.shard import Shard, is_bare


def guard_files(model: nn.Module) -> None:
    if not any(map(layout_of, model.parameters())):
        return
    for module in model.modules():
        module.register_load_state_dict_pre_hook(_keep_parameters)
        if hasattr(type(module), "save_pretrained") and any(map(layout_of, module.parameters())):
            vars(module)["save_pretrained"] = functools.partial(_save_whole, module)


def _save_whole(module: Any, *args: Any, **kwargs: Any) -> Any:
    given = kwargs.get("state_dict")
    if given is None or any(isinstance(each, Shard) for each in given.values()):
        raise ValueError(
            "save_pretrained would write this replica's shards, which no model can load. Call "
            "weights = instep.full_state_dict(model) on every replica, and pass state_dict=weights."
        )
    return type(module).save_pretrained(module, *args, **kwargs)


def _keep_parameters(
    _module: nn.Module, _state: Any, _prefix: str, notes: Any, *_rest: Any
) -> None:
    """Under `assign=True`, they would be replaced with tensors that are not parallel."""
    notes["assign_to_params_buffers"] = False


def sign_own_files(module: nn.Module) -> None:
    """For bare shards, which their libraries mean to be saved by each replica."""
    module.register_state_dict_post_hook(_sign)
    module.register_load_state_dict_pre_hook(_check_signature)


def _starts(module: nn.Module) -> dict[str, list[list[int]]]:
    layouts = {
        name: layout_of(x) for name, x in module.named_parameters(recurse=False) if is_bare(x)
    }
    return {name: [list(x.start) for x in each.pieces] for name, each in layouts.items() if each}


def _sign(module: nn.Module, _state: Any, _prefix: str, notes: dict[str, Any]) -> None:
    notes["instep_starts"] = _starts(module)


def _check_signature(module: nn.Module, _state: Any, prefix: str, notes: Any, *_rest: Any) -> None:
    saved = notes.get("instep_starts", {})
    for name, starts in _starts(module).items():
        if saved.get(name, starts) != starts:
            raise ValueError(
                f"{prefix}{name} is another replica's shard: it starts at {saved[name]}, and this "
                f"replica's at {starts}. Load on each replica the file that it saved, or use "
                "instep.save and instep.load."
            )

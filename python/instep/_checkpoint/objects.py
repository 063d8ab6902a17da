"""What is saved of each kind of object, and whether a saved state fits one."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from instep._base.optimizers import parameters_of
from instep._checkpoint.encoding import Held, Stored
from instep._checkpoint.frozen_base import frozen_base, left_out
from instep._sharding.divided_optimizer import MASTER, DividedOptimizer
from instep._sharding.dtensor import from_dtensor
from instep._sharding.host_share import HostShare
from instep._sharding.layout import layout_or_whole
from instep._sharding.shard import Shard


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def kind_of(value: Any) -> str:
    if isinstance(value, nn.Module):
        return "module"
    if isinstance(value, Optimizer):
        return "optimizer"
    return "object" if is_stateful(value) else "value"


def named(model: Any, optimizer: Any, others: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `save` or `load`, by name."""
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be the torch.nn.Module itself, not {type(model).__name__}.")
    if optimizer is not None and not is_stateful(optimizer):
        raise TypeError(f"optimizer must be the optimizer itself, not {type(optimizer).__name__}.")
    given = {"model": model, "optimizer": optimizer}
    return {name: value for name, value in given.items() if value is not None} | others


def parameter_names(objects: Mapping[str, Any]) -> dict[int, str]:
    return {
        id(parameter): f"{owner}.{name}"
        for owner, module in objects.items()
        if isinstance(module, nn.Module)
        for name, parameter in module.named_parameters()
    }


def parameters_by_owner(objects: Mapping[str, Any]) -> dict[str, list[Tensor]]:
    return {
        name: parameters_of(each) if isinstance(each, Optimizer) else list(each.parameters())
        for name, each in objects.items()
        if isinstance(each, nn.Module | Optimizer)
    }


def module_state(module: nn.Module) -> dict[str, Any]:
    state, base = module.state_dict(keep_vars=True), left_out(module)
    return {key: value for key, value in state.items() if key not in base}


def check_module(name: str, module: nn.Module, saved: dict[str, Any]) -> None:
    own = module.state_dict(keep_vars=True)
    missing = own.keys() - frozen_base(module).keys() - saved.keys()
    _check_same_names(name, missing, saved.keys() - own.keys())
    sources: dict[int, tuple[str, str]] = {}
    for key, stored in saved.items():
        if not isinstance(stored, Stored) or not isinstance(tensor := own[key], Tensor):
            continue
        if tensor.is_meta:
            raise ValueError(f"{name}.{key} is on the meta device. Give it memory first.")
        _check_shape(f"{name}.{key}", stored.shape, tensor)
        twin, source = sources.setdefault(id(tensor), (key, stored.name))
        if source != stored.name:
            raise ValueError(f"{twin} and {key} are tied in {name}, but not in the checkpoint.")


def optimizer_state(optimizer: Optimizer, names: dict[int, str]) -> dict[str, Any]:
    """Its state_dict, and what it takes to match its parameters with another optimizer's."""
    if isinstance(optimizer, DividedOptimizer):
        state = optimizer.shares_state_dict()
    else:
        state = optimizer.state_dict()
    parameters = _by_index(optimizer, state)
    state["state"] = {
        index: _held(entries, stepped(optimizer, parameters[index]))
        for index, entries in state["state"].items()
    }
    state["parameters"] = {
        index: {"name": names.get(id(parameter)), "shape": _whole_shape(parameter)}
        for index, parameter in parameters.items()
    }
    state["class"] = type(optimizer).__name__
    return state


def stepped(optimizer: Optimizer, parameter: Tensor) -> Tensor:
    """What has the shape and the layout of the optimizer's state for a parameter."""
    return optimizer.share_of(parameter) if isinstance(optimizer, DividedOptimizer) else parameter


def model_for_state(optimizer: Optimizer, like: Tensor, key: str) -> Tensor:
    """What loaded state is laid out as. In SPMD mode, it may have a mark of its own."""
    old = optimizer.state.get(like, {}).get(key)
    return old if isinstance(old, Tensor) and HostShare.by_mark(old) else like


def _held(entries: dict[str, Any], like: Tensor) -> dict[str, Any]:
    """State of its parameter's shape is laid out as that is, unless shards say so themselves."""
    if isinstance(from_dtensor(like), Shard):
        return entries
    return {
        key: Held.like(like, x) if isinstance(x, Tensor) and x.shape == like.shape else x
        for key, x in entries.items()
    }


def upgraded(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept a divided optimizer's own state_dict."""
    if not isinstance(optimizer, DividedOptimizer) or "base_state" not in saved:
        return saved
    state = dict(saved["base_state"])
    for index, weight in saved.get("sharded_master_weights", {}).items():
        state[index] = state.get(index, {}) | {MASTER: weight}
    return {key: saved[key] for key in ("param_groups", "parameters", "class")} | {"state": state}


def check_undivided(name: str, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """That state_dict is whole only if one replica had all of it."""
    is_old = isinstance(optimizer, DividedOptimizer) and "base_state" in saved
    for index, entries in saved["base_state"].items() if is_old else ():
        shapes = {value.shape for value in entries.values() if isinstance(value, Stored)}
        if shapes - {(), saved["parameters"][index]["shape"] or (1,)}:
            raise ValueError(f"It has only the first replica's part of {name}. Load without that.")


def fit_optimizer(
    name: str, optimizer: Optimizer, saved: dict[str, Any], names: dict[int, str]
) -> dict[int, Tensor]:
    """For each saved index, the parameter that it means. They are matched by name if both can."""
    if saved["class"] != type(optimizer).__name__:
        raise ValueError(f"{name} was {saved['class']}, and is now {type(optimizer).__name__}.")
    sizes = [
        [len(g["params"]) for g in gs] for gs in (saved["param_groups"], optimizer.param_groups)
    ]
    if sizes[0] != sizes[1]:
        raise ValueError(f"{name} had groups of {sizes[0]} parameters, and now has {sizes[1]}.")
    matched: dict[int, Tensor] = {}
    for old, new in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        parameters = new["params"]
        old_names = [saved["parameters"][index]["name"] for index in old["params"]]
        by_name = {names.get(id(parameter)): parameter for parameter in parameters}
        if None not in old_names and None not in by_name:
            _check_same_names(name, by_name.keys() - old_names, old_names - by_name.keys())
            parameters = [by_name[each] for each in old_names]
        matched.update(zip(old["params"], parameters, strict=True))
    for index, parameter in matched.items():
        old = saved["parameters"][index]
        _check_shape(old["name"] or f"parameter {index} of {name}", old["shape"], parameter)
    return matched


def for_optimizer(
    optimizer: Optimizer, saved: dict[str, Any], matched: dict[int, Tensor]
) -> dict[str, Any]:
    """A state_dict whose groups list their parameters in this optimizer's order."""
    indices = {id(parameter): index for index, parameter in matched.items()}
    groups = [
        {key: value for key, value in old.items() if key != "param_names"}
        | {"params": [indices[id(parameter)] for parameter in new["params"]]}
        for old, new in zip(saved["param_groups"], optimizer.param_groups, strict=True)
    ]
    state = {key: value for key, value in saved.items() if key not in ("parameters", "class")}
    return state | {"param_groups": groups}


def _by_index(optimizer: Optimizer, state: dict[str, Any]) -> dict[int, Tensor]:
    return {
        index: parameter
        for packed, group in zip(state["param_groups"], optimizer.param_groups, strict=True)
        for index, parameter in zip(packed["params"], group["params"], strict=True)
    }


def _whole_shape(tensor: Tensor) -> tuple[int, ...]:
    return layout_or_whole(tensor).whole_shape


def _check_shape(name: str, saved: tuple[int, ...], tensor: Tensor) -> None:
    if saved != _whole_shape(tensor):
        raise ValueError(
            f"{name} has shape {list(saved)} in the checkpoint, and {list(_whole_shape(tensor))} "
            "here. Build it as it was saved."
        )


def _check_same_names(owner: str, missing: Iterable[Any], unexpected: Iterable[Any]) -> None:
    problems = [
        f"{words} {listed(names)}"
        for words, names in (("lacks", set(missing)), ("has the unknown", set(unexpected)))
        if names
    ]
    if problems:
        raise ValueError(f"The saved {owner} {', and '.join(problems)}. Build it as it was saved.")


def listed(names: Iterable[str], most: int = 5) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:most]) + f" and {len(ordered) - most} more" * (len(ordered) > most)

"""Lightning's checkpoints hold whole tensors. This gathers shards for them, and cuts them again."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from instep._base.optimizers import parameters_of
from instep._sharding.layout import layout_of, local_shape
from instep._sharding.shard import is_bare, laid_out_like
from instep._sharding.whole import gather, own_part


def optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    """Its `state_dict`, as the plain model's optimizer would give it. Every replica calls it."""
    saved = optimizer.state_dict()
    saved["state"] = {
        key: _gathered(state, parameter)
        for key, state, parameter in _with_parameters(saved, optimizer)
    }
    return saved


def gather_state_in_place(optimizer: Optimizer) -> None:
    for parameter in parameters_of(optimizer):
        if parameter in optimizer.state:
            optimizer.state[parameter] = _gathered(optimizer.state[parameter], parameter)


def accept_whole_state(optimizer: Optimizer) -> Optimizer:
    optimizer.register_load_state_dict_pre_hook(_cut_optimizer_state)
    return optimizer


def cut_weights(model: nn.Module, weights: Mapping[str, Any]) -> Any:
    own: Any = copy.copy(weights)  # It keeps the modules' version numbers.
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in own:
            own[name] = _own_part(own[name], tensor)
    return own


def _with_parameters(saved: dict[str, Any], optimizer: Optimizer) -> list[tuple[Any, Any, Tensor]]:
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    parameters = parameters_of(optimizer)
    # The optimizer itself reports groups that differ.
    pairs = zip(keys, parameters, strict=False)
    return [(key, saved["state"][key], each) for key, each in pairs if key in saved["state"]]


def _gathered(state: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    def whole(value: Any) -> Any:
        is_part = is_bare(parameter) and getattr(value, "shape", None) == parameter.shape
        layout = layout_of(parameter if is_part else value)
        return gather(value, layout) if layout else value

    return {key: whole(value) for key, value in state.items()}


def _cut_optimizer_state(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    cut = {
        key: {name: _own_part(value, parameter) for name, value in state.items()}
        for key, state, parameter in _with_parameters(saved, optimizer)
    }
    return saved | {"state": saved["state"] | cut}


def _own_part(value: Any, like: Any) -> Any:
    layout = layout_of(like)
    if layout is None or not isinstance(value, Tensor) or value.shape != layout.whole_shape:
        return value
    return laid_out_like(own_part(value.cpu(), layout, local_shape(like)), like)

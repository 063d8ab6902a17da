"""Lets PyTorch's elementwise optimizers step on the parts, with no Python between their ops."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep._sharding.layout import locally
from instep._sharding.shard import Shard, laid_out_like, part_like
from instep._step.elementwise import ELEMENTWISE

# For each optimizer, how its state looked when that was last all shards.
_seen: weakref.WeakKeyDictionary[Optimizer, tuple[Any, int]] = weakref.WeakKeyDictionary()


def stepping_locally(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def local_step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        if type(optimizer) not in ELEMENTWISE or not any(isinstance(x, Shard) for x in parameters):
            return step(optimizer, *args, **kwargs)
        closure = args[0] if args else kwargs.get("closure")
        loss = torch.enable_grad()(closure)() if closure else None
        _make_state_shards(optimizer, are_parts=False)
        try:
            with locally():
                step(optimizer)
        finally:
            _make_state_shards(optimizer, are_parts=True)
        return loss

    return local_step


def _make_state_shards(optimizer: Optimizer, are_parts: bool) -> None:
    """A step makes parts, and `load_state_dict` may bring whole tensors."""
    state, count = _seen.get(optimizer, (None, 0))
    present = sum(map(len, optimizer.state.values()))
    if state is optimizer.state and count == present:
        return
    for parameter, entries in optimizer.state.items():
        for key, value in entries.items() if isinstance(parameter, Shard) else ():
            if type(value) is not Tensor or not value.dim():
                continue
            if are_parts:
                laid_out_like(value, parameter)
            elif value.shape == parameter.shape:
                entries[key] = laid_out_like(part_like(value, parameter), parameter)
            else:
                raise ValueError(
                    f"The optimizer's {key} has shape {list(value.shape)}, and its parameter "
                    f"{list(parameter.shape)}. Load whole tensors into it, or use instep.load."
                )
    _seen[optimizer] = optimizer.state, present

"""Makes PyTorch's own gradient clipping and loss scaling see one device's gradients.

A replica may hold only shards of them, or its own batch's if they were set by hand.
"""

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.utils import clip_grad

from instep._collectives import all_reduce
from instep._layout import layout_of
from instep._mesh import Group
from instep._native import core
from instep._optimizers import parameters_of
from instep._parallel_models import spreads
from instep._reducer import reducers_of

# PyTorch takes the norm of bare gradients, so their layouts are found through their modules.
_watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_watched_lock = threading.Lock()


def install() -> None:
    local_norm, unscale = clip_grad._get_total_norm, GradScaler._unscale_grads_
    clip_values = clip_grad.clip_grad_value_

    @functools.wraps(local_norm)
    def total_norm(
        tensors: Tensor | Iterable[Tensor],
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Tensor:
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        _average_if_set_by_hand(_owners_of(tensors))
        by_groups = _by_groups(tensors)
        if not any(by_groups):
            return local_norm(by_groups[()], norm_type, error_if_nonfinite, foreach)
        shards = [(parts, [group.ordinals for group in key]) for key, parts in by_groups.items()]
        return local_norm(core.total_norm(shards, float(norm_type)), 1, error_if_nonfinite)

    @functools.wraps(unscale)
    def unscale_together(scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = parameters_of(optimizer)
        _average_if_set_by_hand(parameters)
        overflows = unscale(scaler, optimizer, *args, **kwargs)
        for reducer in reducers_of(parameters):
            if not reducer.has_local_gradients():
                reducer.note_changed_alike()  # The scale is on the host, and the same on all.
        for group in dict.fromkeys(group for each in parameters for group in _split_over(each)):
            for overflow in overflows.values():
                overflow.copy_(all_reduce(overflow, "max", group))
        return overflows

    @functools.wraps(clip_values)
    def clip_averages(parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        _average_if_set_by_hand(parameters)
        clip_values(parameters, *args, **kwargs)

    clip_grad.clip_grad_value_ = torch.nn.utils.clip_grad_value_ = clip_averages
    clip_grad._get_total_norm = torch.nn.utils.get_total_norm = total_norm
    GradScaler._unscale_grads_ = unscale_together  # type: ignore[method-assign, assignment]


def watch_shards(modules: Iterable[nn.Module]) -> None:
    """Their own parameters may have layouts."""
    with _watched_lock:
        _watched.update(modules)


def _owners_of(grads: list[Tensor]) -> list[Tensor]:
    ids = set(map(id, grads))
    return [x for spread in spreads() for x in spread.parameters.values() if id(x.grad) in ids]


def _average_if_set_by_hand(parameters: list[Tensor]) -> None:
    for reducer in reducers_of(parameters):
        if not reducer.has_local_gradients():  # Those of `no_sync` are not yet complete.
            reducer.reduce()


def _split_over(tensor: Tensor) -> tuple[Group, ...]:
    layout = layout_of(tensor)
    return layout.split_over if layout else ()


def _by_groups(tensors: Iterable[Tensor]) -> dict[tuple[Group, ...], list[Tensor]]:
    """Sorts parameters and gradients by the groups that they are split over."""
    tensors = list(tensors)  # Keeps alive the objects whose ids are compared.
    with _watched_lock:
        parameters = [each for module in _watched for each in list(module._parameters.values())]
    # Gradients on other devices belong to other threads, which may be freeing them.
    devices = {tensor.device for tensor in tensors}
    owners = {
        id(each.grad): each
        for each in parameters
        if isinstance(each, nn.Parameter) and each.device in devices
    }
    found = defaultdict(list)
    for tensor in tensors:
        found[_split_over(owners.get(id(tensor), tensor))].append(tensor)
    return found

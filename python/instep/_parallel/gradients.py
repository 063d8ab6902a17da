"""Clipping and loss scaling that see one device's gradients.

A replica may hold only shards of them, or its own batch's if they were set by hand.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor, nn

from instep._base.native import core
from instep._parallel.data.reducer import reducers_of
from instep._parallel.models import note_change, spreads
from instep._runtime.collectives import all_reduce
from instep._runtime.mesh import Group
from instep._sharding.layout import layout_of, locally

# The gradients of bare shards have no layouts, so those are found through their modules.
_watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_watched_lock = threading.Lock()


def norm_of_shards(tensors: list[Tensor], order: float) -> Tensor | None:
    """That of the whole tensors. None if these are whole."""
    with locally():
        owners, by_groups = _owners_of(tensors), _by_groups(tensors)
    average_if_set_by_hand(owners)
    if not any(by_groups):
        return None
    shards = [(parts, [group.ordinals for group in key]) for key, parts in by_groups.items()]
    return core.total_norm(shards, order)


def agree_on_overflow(parameters: list[Tensor], overflows: Iterable[Tensor]) -> None:
    """After a loss scaler has divided these parameters' gradients."""
    for reducer in reducers_of(parameters):
        if not reducer.has_local_gradients():
            reducer.note_changed_alike()  # The scale is on the host, and the same on all.
    for group in dict.fromkeys(group for each in parameters for group in _split_over(each)):
        for overflow in overflows:
            overflow.copy_(all_reduce(overflow, "max", group))


def watch_shards(modules: Iterable[nn.Module]) -> None:
    """Their own parameters may be bare shards."""
    with _watched_lock:
        _watched.update(modules)
    note_change()


def _owners_of(grads: list[Tensor]) -> list[Tensor]:
    ids = set(map(id, grads))
    known = (x for spread in spreads() for x in (*spread.parameters.values(), *spread.adopted))
    return [x for x in known if id(x.grad) in ids]


def average_if_set_by_hand(parameters: list[Tensor]) -> None:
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

"""Walks a batch with PyTorch's pytree, and keeps all else about it."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves, tree_map


def move(batch: Any, device: torch.device) -> Any:
    # A packed sequence knows that its batch sizes must stay on the CPU.
    return map_leaves(batch, (torch.Tensor, PackedSequence), lambda leaf: leaf.to(device))


def leaves_of(batch: Any) -> list[Any]:
    """All in `batch` that is no container."""
    leaves: list[Any] = []
    for part in tree_leaves(batch, is_leaf=_is_closed_to_pytree):
        if isinstance(part, Mapping):
            leaves += leaves_of(list(part.values()))
        elif isinstance(part, list | tuple):
            leaves += leaves_of(list(part))
        elif _is_record(part):
            leaves += leaves_of([getattr(part, field.name) for field in dataclasses.fields(part)])
        else:
            leaves.append(part)
    return leaves


def map_leaves(batch: Any, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """Rebuilds `batch` with `function` applied to each part that is of that kind."""
    return map_parts(batch, lambda part: isinstance(part, kind), function)


def map_parts(batch: Any, is_chosen: Callable[[Any], bool], function: Callable[[Any], Any]) -> Any:
    return _map(batch, is_chosen, lambda leaf: function(leaf) if is_chosen(leaf) else leaf)


def swap_tensors(batch: Any, swap: Callable[[Any], Any]) -> Any:
    """As `move` would with `swap`, but containers that can change stay the same objects."""
    if isinstance(batch, torch.Tensor | PackedSequence):
        return swap(batch)
    if _is_record(batch) and hasattr(batch, "__dict__"):
        swap_tensors(vars(batch), swap)
        if not isinstance(batch, MutableMapping):
            return batch
    if isinstance(batch, MutableMapping | list):
        for key, item in list(enumerate(batch) if isinstance(batch, list) else batch.items()):
            if (swapped := swap_tensors(item, swap)) is not item:
                batch[key] = swapped
        return batch
    changes = []

    def visit(part: Any) -> Any:
        changes.append((swapped := swap_tensors(part, swap)) is not part)
        return swapped

    rebuilt = map_parts(batch, lambda part: part is not batch, visit)
    return rebuilt if any(changes) else batch


def _map(batch: Any, is_whole: Callable[[Any], bool], function: Callable[[Any], Any]) -> Any:
    """The pytree opens only classes that are registered, and collators return their own."""

    def inside(items: Any) -> Any:
        return tree_map(visit, items, is_leaf=lambda x: is_whole(x) or _is_closed_to_pytree(x))

    def visit(part: Any) -> Any:
        if isinstance(part, torch.Tensor) or is_whole(part):
            return function(part)
        if isinstance(part, Mapping):
            return _mapping_like(part, inside(dict(part)))
        if isinstance(part, list | tuple):
            return type(part)([inside(item) for item in part])
        if _is_record(part):
            record = copy.copy(part)
            for field in dataclasses.fields(part):
                object.__setattr__(record, field.name, inside(getattr(part, field.name)))
            return record
        return function(part)

    return inside(batch)


def _is_closed_to_pytree(part: Any) -> bool:
    """It would rebuild an OrderedDict without its attributes, such as a state_dict's versions, and
    copy a deque, which is some object's history and no batch."""
    return isinstance(part, Mapping | deque) and type(part) is not dict


def _is_record(part: Any) -> bool:
    return dataclasses.is_dataclass(part) and not isinstance(part, type)


def _mapping_like(original: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if isinstance(original, MutableMapping):
        rebuilt = copy.copy(original)
        for key, item in items.items():
            rebuilt[key] = item
        return rebuilt
    try:
        return type(original)(items)  # type: ignore[call-arg]
    except TypeError:
        return items

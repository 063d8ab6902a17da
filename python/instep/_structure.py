"""Moves the tensors of a batch, and keeps all else about it."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def move(batch: Any, device: torch.device) -> Any:
    # A packed sequence knows that its batch sizes must stay on the CPU.
    return map_leaves(batch, (torch.Tensor, PackedSequence), lambda leaf: leaf.to(device))


def leaves_of(batch: Any) -> list[Any]:
    """All in `batch` that is no container."""
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif _is_record(batch):
        batch = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    if not isinstance(batch, list | tuple):
        return [batch]
    return [leaf for part in batch for leaf in leaves_of(part)]


def map_leaves(batch: Any, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """Rebuilds `batch` with `function` applied to each part that is of that kind."""
    return map_parts(batch, lambda part: isinstance(part, kind), function)


def map_parts(batch: Any, is_chosen: Callable[[Any], bool], function: Callable[[Any], Any]) -> Any:
    def mapped(item: Any) -> Any:
        return map_parts(item, is_chosen, function)

    if is_chosen(batch):
        return function(batch)
    if isinstance(batch, Mapping):
        return _rebuild_mapping(batch, {key: mapped(item) for key, item in batch.items()})
    if isinstance(batch, tuple) and hasattr(batch, "_make"):
        return batch._make(map(mapped, batch))
    if isinstance(batch, list | tuple):
        return type(batch)([mapped(item) for item in batch])
    if _is_record(batch):
        rebuilt = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(rebuilt, field.name, mapped(getattr(batch, field.name)))
        return rebuilt
    return batch


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _rebuild_mapping(original: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if isinstance(original, MutableMapping):
        rebuilt = copy.copy(original)
        for key, item in items.items():
            rebuilt[key] = item
        return rebuilt
    try:
        return type(original)(items)  # type: ignore[call-arg]
    except TypeError:
        return items

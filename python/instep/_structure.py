"""Moves the tensors of a batch, and keeps all else about it."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def move(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to(device)
    if isinstance(batch, PackedSequence):
        # It knows that its batch sizes must stay on the CPU.
        return batch.to(device)  # type: ignore[arg-type]
    if isinstance(batch, Mapping):
        return _rebuild_mapping(batch, {key: move(item, device) for key, item in batch.items()})
    if isinstance(batch, tuple) and hasattr(batch, "_make"):
        return batch._make(move(item, device) for item in batch)
    if isinstance(batch, list | tuple):
        return type(batch)([move(item, device) for item in batch])
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        moved = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(moved, field.name, move(getattr(batch, field.name), device))
        return moved
    return batch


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

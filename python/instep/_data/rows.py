"""Cuts and joins batches that have been collated, along their first dimension."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep._base.trees import leaves_of, map_parts

_SCALARS = str, bytes, int, float


def _is_column(part: Any) -> bool:
    """Whether it has an entry for each sample."""
    if isinstance(part, Tensor | np.ndarray):
        return part.ndim > 0
    is_plain_list = type(part) in (list, tuple) and len(part) > 0
    return is_plain_list and all(isinstance(each, _SCALARS) for each in part)


def _map_columns(batch: Any, function: Callable[[Any], Any]) -> Any:
    return map_parts(batch, _is_column, function)


def columns_of(batch: Any) -> list[Any]:
    columns: list[Any] = []
    _map_columns(batch, columns.append)
    return columns


def row_count(batch: Any) -> int | None:
    """None if its parts disagree, or if one describes the batch as a whole."""
    others = leaves_of(_map_columns(batch, lambda _: None))
    counts = set(map(len, columns_of(batch)))
    is_made_of_rows = all(isinstance(each, str | None) for each in others)
    return counts.pop() if is_made_of_rows and len(counts) == 1 else None


def cut(batch: Any, start: int, end: int) -> Any:
    return _map_columns(batch, lambda column: column[start:end])


def join(first: Any, second: Any) -> Any:
    """Raises ValueError if their samples differ in shape."""
    others = iter(columns_of(second))

    def extended(column: Any) -> Any:
        other = next(others)
        if not isinstance(column, Tensor | np.ndarray):
            return column + other
        if column.shape[1:] != other.shape[1:]:
            raise ValueError("the shapes differ")
        concatenate: Any = torch.cat if isinstance(column, Tensor) else np.concatenate
        return concatenate([column, other])

    return _map_columns(first, extended)

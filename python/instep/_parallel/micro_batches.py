"""Cuts a batch into micro-batches."""

from typing import Any

import numpy as np
from torch import Tensor

from instep._base.trees import leaves_of, map_parts


def rows_of(batch: Any) -> int:
    """A tensor with one row beside longer ones, as positions may have, is for all of them."""
    lengths = {len(x) for x in tensors_in(batch) if x.dim()}
    if len(lengths - {1}) > 1 or not lengths or 0 in lengths:
        raise ValueError(
            "forward_backward cuts a batch along the first dimension of its tensors, which has "
            f"the sizes {sorted(lengths)}. Give them all one row for each sample."
        )
    return max(lengths)


def cut(batch: Any, count: int) -> list[Any]:
    """Into copies, since views at other offsets would each make another program."""
    if count == 1:
        return [batch]
    rows = rows_of(batch)

    def has_rows(x: Any) -> bool:
        if isinstance(x, Tensor | np.ndarray):
            return x.shape[:1] == (rows,)
        is_list = isinstance(x, list | tuple) and x is not batch
        return is_list and len(x) == rows and not tensors_in(x)

    def part(index: int) -> Any:
        first, end = (rows * i // count for i in (index, index + 1))

        def of(x: Any) -> Any:
            return x[first:end].clone() if isinstance(x, Tensor) else x[first:end]

        return map_parts(batch, has_rows, of)

    return list(map(part, range(count)))


def tensors_in(batch: Any) -> list[Tensor]:
    return [x for x in leaves_of(batch) if isinstance(x, Tensor)]

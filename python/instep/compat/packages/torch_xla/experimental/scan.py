"""A loop over the first dimension of tensors. Instep compiles what repeats once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only

from ._iterating import check_carry, partitioned, with_gradient_alike


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    partition_fn: Any = None,
    is_fn_pure: bool = False,
) -> tuple[Any, Any]:
    """Calls `carry, y = fn(carry, x)` for each slice `x`. Returns the carry and the stacked `y`."""
    if not callable(fn):
        raise ValueError(f"scan: fn must be a function of the carry and a slice, not {fn!r:.80}.")
    body = partitioned(fn, partition_fn)
    init, xs = tree_map_only(Tensor, with_gradient_alike, (init, xs))
    carry, ys = _copied(init), []
    for x in _slices_of(xs):
        versions = _versions(carry, x)
        result = body(carry, x)
        if _versions(carry, x) != versions:
            raise RuntimeError(
                "scan: fn changed its carry or its slice with an in-place operation. Clone that "
                "first, and return the new value."
            )
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError("scan: fn must return a pair: the new carry, and an output or None.")
        check_carry("scan: fn", carry, result[0])
        carry = result[0]
        ys.append(result[1])
    return carry, tree_map(_stacked, *ys)


def _slices_of(xs: Any) -> list[Any]:
    """Copies, since views at other offsets would each be read by other code."""
    leaves, structure = tree_flatten(xs)
    shapes = [list(x.shape) if isinstance(x, Tensor) else [] for x in leaves]
    lengths = {shape[0] if shape else 0 for shape in shapes}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"scan: the leaves of xs have the shapes {shapes}. Pass one or more tensors, whose "
            "first dimensions have one size above zero."
        )
    slices = zip(*(x.unbind() for x in leaves), strict=True)
    return [structure.unflatten(_copied(each)) for each in slices]


def _copied(nest: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, nest)


def _versions(*nests: Any) -> list[int]:
    tensors = (x for x in tree_leaves(nests) if isinstance(x, Tensor))
    return [x._version for x in tensors if not x.is_inference()]


def _stacked(*outputs: Any) -> Tensor | None:
    return None if all(y is None for y in outputs) else torch.stack(outputs)

"""Ops that the device takes from PyTorch's decompositions, which write them in other ops."""

import functools
from typing import Any

import torch

from instep._base.native import core

# Each is checked against the CPU by tests/opinfo.py. A decomposition runs Python on every call, so
# an op that models call often belongs in C++.
_OPS = (
    "_addmm_activation",
    "channel_shuffle",
    "col2im",
    "im2col",
    "isin.Scalar_Tensor",
    "isin.Tensor_Scalar",
    "linalg_cross",
    "narrow_copy",
    "pixel_shuffle",
    "pixel_unshuffle",
    "renorm",
    "trace",
    "tril_indices",
    "triu_indices",
)

_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    for name in _OPS:
        fallback = torch.library.get_kernel(f"aten::{name}", "XLA")
        _library.impl(name, functools.partial(_decomposed, name, fallback), "XLA", with_keyset=True)
    core.register_other_forms([f"aten::{name}" for name in _OPS])


def _decomposed(name: str, fallback: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Importing these takes a second, which most programs need not spend.
    from torch._decomp import decomposition_table

    packet, _, overload = name.partition(".")
    decomposition = decomposition_table[
        getattr(getattr(torch.ops.aten, packet), overload or "default")
    ]
    try:
        with torch._C._DisableAutocast():
            result = decomposition(*args, **kwargs)
    except Exception:
        result = None
    if result is None:
        # The CPU computes what the decomposition cannot, or raises eager's own error.
        return fallback.call_boxed(keys, *args, **kwargs)
    # With nothing to move, a decomposition may return a view, which these ops never do.
    is_view = torch.is_tensor(args[0]) and result.untyped_storage() is args[0].untyped_storage()
    return result.clone() if is_view else result

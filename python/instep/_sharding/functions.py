"""Sorts PyTorch's functions by what they need of a tensor that is split."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


class Need(enum.Enum):
    # Any part gives the answer, as for the dtype.
    NO_VALUES = enum.auto()
    SHAPE = enum.auto()
    # The result is the tensor again, perhaps copied or converted.
    ITSELF = enum.auto()
    # Each element of the result depends on that of each operand alone.
    ELEMENT = enum.auto()
    # A sum or a norm, which parts can make if it is over all elements.
    TOTAL = enum.auto()
    WHOLE = enum.auto()


@dataclass(frozen=True)
class Function:
    # A property's is its own, or for the setter, that with "=".
    name: str
    need: Need
    writes_first: bool = False


_NEEDS = {
    Need.NO_VALUES: """
        __dir__ _has_compatible_shallow_copy_type _is_view _is_zerotensor data_ptr dim element_size
        get_device is_complex is_conj is_contiguous is_floating_point is_inference is_neg is_pinned
        is_set_to is_shared is_signed ndimension new_empty new_empty_strided new_full new_ones
        new_zeros register_post_accumulate_grad_hook requires_grad_ result_type
        retain_grad storage_offset untyped_storage detach_ share_memory_ record_stream
    """,
    Need.SHAPE: "__len__ nbytes nelement numel shape size stride",
    Need.ITSELF: "bfloat16 clone contiguous cpu data detach double float half to type type_as",
    Need.ELEMENT: "copy empty_like fill full_like ones_like zero zeros_like",
    # PyTorch tags it as pointwise.
    Need.WHOLE: "equal",
    Need.TOTAL: "linalg_vector_norm mean norm sum",
}
_BY_NAME = {name: need for need, names in _NEEDS.items() for name in names.split()}
_VIEWS = ["H", "T", "mH", "mT", "imag", "real"]
_UPDATES = [
    "add",
    "and",
    "div",
    "floordiv",
    "lshift",
    "mod",
    "mul",
    "or",
    "pow",
    "rshift",
    "sub",
    "truediv",
    "xor",
]
_IN_PLACE = {"__setitem__", *(f"__i{each}__" for each in _UPDATES)}


@functools.cache
def describe(function: Callable[..., Any]) -> Function:
    name = function.__name__
    if name in ("__get__", "__set__", "__delete__"):
        field = getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
        if name != "__get__":
            return Function(f"{field}=", Need.NO_VALUES)
        return Function(
            field, Need.WHOLE if field in _VIEWS else _BY_NAME.get(field, Need.NO_VALUES)
        )
    if name in _BY_NAME:
        return Function(name, _BY_NAME[name])
    writes_first = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    op = name.removeprefix("_foreach").strip("_")
    op = op[1:] if name in _IN_PLACE or op in ("rdiv", "rpow", "rtruediv") else op
    is_elementwise = _BY_NAME.get(op) is Need.ELEMENT or _is_pointwise(op.removeprefix("true"))
    return Function(name, Need.ELEMENT if is_elementwise else Need.WHOLE, writes_first)


def _is_pointwise(name: str) -> bool:
    """By PyTorch's tag on its plainest form. That of `max` reduces, though another has the tag."""
    if not name.isidentifier() or not isinstance(
        op := getattr(torch.ops.aten, name, None), torch._ops.OpOverloadPacket
    ):
        return False
    forms = [x for x in ("Tensor", "Tensor_Scalar", "Scalar", "default") if x in op.overloads()]
    return bool(forms) and torch.Tag.pointwise in getattr(op, forms[0]).tags

"""The few functions of torch_xla's extension that other libraries call."""

from typing import NoReturn

import torch

from instep._base.native import core
from instep._runtime import platforms


def _xla_get_tensor_id(tensor: torch.Tensor) -> int:
    """Transformers and PEFT find tied weights by it."""
    return int(tensor.untyped_storage()._cdata)


def _xla_get_default_device() -> str:
    return f"xla:{core.current_index()}"


def _xla_runtime_is_initialized() -> bool:
    return core.is_started()


def _xla_set_mat_mul_precision(precision: str) -> None:
    """On the CPU, products have their operands' full precision, which meets any of the three."""
    if precision not in ("default", "high", "highest"):
        raise ValueError(
            f'The precision must be "default", "high" or "highest", not {precision!r}.'
        )
    if platforms.current_name() != "cpu":
        torch.set_float32_matmul_precision("medium" if precision == "default" else precision)


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"torch_xla._XLAC.{name} is private to torch_xla, and Instep has no such function. "
        "Use the public API."
    )

"""The few functions of torch_xla's extension that other libraries call."""

from collections.abc import Sequence
from typing import NoReturn

import torch

from instep._base.native import core
from instep._runtime import platforms, spmd

from .distributed.spmd import _manual, _tiles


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


def _get_xla_sharding_spec(tensor: torch.Tensor) -> str:
    return _tiles.text_of(spmd.sharding_of(tensor) if spmd.is_on() else None)


def _get_xla_sharding_type(tensor: torch.Tensor) -> int | None:
    sharding = spmd.sharding_of(tensor) if spmd.is_on() else None
    return None if sharding is None else _tiles.type_of(sharding)


def _xla_spmd_all_reduce(
    reduce_type: str, input: torch.Tensor, scale: float, groups: Sequence[Sequence[int]]
) -> torch.Tensor:
    return _manual.reduce_parts(reduce_type, input, scale, groups)


def _xla_spmd_reduce_scatter(
    reduce_type: str,
    input: torch.Tensor,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Sequence[Sequence[int]],
) -> torch.Tensor:
    if shard_count != (size := len(groups[0]) if len(groups) else spmd.device_count()):
        raise ValueError(f"shard_count is {shard_count}, but a group has {size} devices.")
    return _manual.reduce_parts(reduce_type, input, scale, groups, scatter_dim)


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"torch_xla._XLAC.{name} is private to torch_xla, and Instep has no such function. "
        "Use the public API."
    )

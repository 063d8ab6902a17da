"""Collectives with torch_xla's derivatives, which suit a loss that every replica computes alike.

They are those of Megatron's region mappings. `instep.all_reduce` and `instep.all_gather` have the
true transposes.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

import instep
from instep._base.native import core
from instep._parallel.data.batch_norm import WholeBatch
from instep._runtime.collectives import ordinals_of
from instep._runtime.mesh import everyone

from .. import _missing
from . import _collectives
from ._collectives import Groups


class AllReduce(torch.autograd.Function):
    """The derivative is that of the result by this replica's own input."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, reduce_type: str, scale: float, groups: Groups) -> Tensor:
        combined: Tensor = _collectives.all_reduce(reduce_type, input, groups=groups)
        ctx.reduce_type, ctx.scale = reduce_type, scale
        if reduce_type != "sum":
            ctx.save_for_backward(input, combined)
        return combined if scale == 1 else combined * scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.reduce_type != "sum":
            own, combined = ctx.saved_tensors
            is_product = ctx.reduce_type == "mul"
            grad = grad * (
                torch.where(own != 0, combined / own, 0) if is_product else own == combined
            )
        return grad * ctx.scale, None, None, None


_all_reduce: Any = AllReduce.apply


def _say_derivative_is_partial(name: str, value: Tensor) -> None:
    if value.requires_grad and torch.is_grad_enabled() and instep.world_size() > 1:
        _missing.say_once(
            f"As in torch_xla, the derivative of {name} leaves out the other replicas' gradients, "
            f"so training with it does not give one device's. instep.{name} does."
        )


def all_reduce(reduce_type: str, value: Tensor, scale: float = 1.0, groups: Groups = None) -> Any:
    _say_derivative_is_partial("all_reduce", value)
    return _all_reduce(value, reduce_type, scale, groups)


def all_gather(value: Tensor, dim: int = 0) -> Tensor:
    """The gradient is this replica's slice of its own, with nothing from the others' losses."""
    _say_derivative_is_partial("all_gather", value)
    return core.gather_from_region(value, dim, ordinals_of(None))


def distributed_mm(w: Tensor, x: Tensor, split: int = 1) -> Tensor:
    """W @ x, where each replica holds its columns `w` of W, and an `x` of its own."""
    rank, depth = instep.ordinal(), w.size(1)
    if x.size(0) != depth * instep.world_size() or x.size(1) % split:
        raise ValueError(
            f"distributed_mm: x of shape {list(x.shape)} needs {depth * instep.world_size()} rows, "
            f"and columns that divide into {split} parts."
        )

    _say_derivative_is_partial("all_gather", x)
    _say_derivative_is_partial("all_reduce", w)

    def product(part: Tensor) -> Any:
        rows = core.gather_from_region(part, 1, ordinals_of(None)).narrow(0, rank * depth, depth)
        return _all_reduce(w @ rows, "sum", 1.0, None).narrow(1, rank * part.size(1), part.size(1))

    return torch.cat([product(part) for part in x.chunk(split, dim=1)], dim=1)


class SyncBatchNorm(torch.nn.modules.batchnorm._BatchNorm):
    """Batch norm over the samples of all replicas, for inputs of two or more dimensions."""

    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__(num_features, eps, momentum)
        self.num_batches_tracked = None  # torch_xla's state dict has no such key.

    def forward(self, input: Tensor) -> Any:
        # The group is found now, since the module may have been built before the replicas were.
        with WholeBatch(everyone()) if self.training else contextlib.nullcontext():
            return super().forward(input)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        torch.nn.Module._load_from_state_dict(self, *args, **kwargs)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(
                f"SyncBatchNorm takes [batch, features, ...], not {list(input.shape)}."
            )

"""Stands other tensors in a module's tables while some code runs."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from instep._sharding.layout import locally

# A table, a name in it, and what is to stand there.
Loan = tuple[dict[str, Any], str, Any]


@contextlib.contextmanager
def lending(loans: Iterable[Loan]) -> Iterator[None]:
    owed = []
    try:
        for table, name, value in loans:
            owed.append((table, name, table[name]))
            table[name] = value
        yield
    finally:
        for table, name, value in owed:
            table[name] = value


def can_be_lent_weights(module: nn.Module) -> bool:
    """Not if it has any in a child, or computes one, as pruning and adapters do."""
    computes_one = any(isinstance(x, Tensor) and x.requires_grad for x in vars(module).values())
    return (
        not computes_one
        and not any(True for x in module.children() for _ in x.parameters())
        and not is_parametrized(module)
    )


def with_scaled_gradient(weight: Tensor, factor: float) -> Tensor:
    """A plain view of what this replica holds."""
    with locally():
        return _ScaleGradient.apply(weight, factor)  # type: ignore[no-untyped-call, no-any-return]


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, factor: float) -> Tensor:
        context.factor = factor
        return weight.view_as(weight)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * context.factor, None

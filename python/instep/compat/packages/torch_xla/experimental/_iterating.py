"""What `scan` and `scan_layers` ask of each pass of their loops."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path
from torch.utils.checkpoint import checkpoint

from instep._runtime import spmd
from instep._sharding.host_share import HostShare


def partitioned(body: Callable[..., Any], partition_fn: Any) -> Callable[..., Any]:
    """Any partition but the default one is there to keep fewer activations, so this keeps none."""
    if partition_fn is None or not torch.is_grad_enabled():
        return body
    # That import takes a second.
    from functorch.compile import default_partition  # type: ignore[import-untyped]

    if partition_fn is default_partition:
        return body
    return functools.partial(checkpoint, body, use_reentrant=False)


def with_gradient_alike(x: Tensor) -> Tensor:
    """Marks its gradient as it is marked. Left alone, XLA may divide that along fewer axes."""
    share = HostShare.by_mark(x) if x.requires_grad and torch.is_grad_enabled() else None
    return _MarkGradient.apply(x, share.sharding) if share else x  # type: ignore[no-untyped-call]


class _MarkGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, sharding: spmd.Sharding) -> Tensor:
        context.sharding = sharding
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        marked = grad.clone(memory_format=torch.contiguous_format)
        spmd.mark(marked, context.sharding)
        return marked, None


def check_carry(who: str, before: Any, after: Any) -> None:
    old, new = _described(before), _described(after)
    if old != new:
        raise ValueError(
            f"{who} was given {', '.join(old)}, and passes on {', '.join(new)}. Keep the "
            "structure and the shapes of what is carried from one pass to the next."
        )


def _described(carry: Any) -> list[str]:
    def describe(leaf: Any) -> str:
        return f"shape {list(leaf.shape)}" if isinstance(leaf, Tensor) else type(leaf).__name__

    leaves, _ = tree_flatten_with_path(carry)
    return sorted(describe(x) + f" at {keystr(path)}" * bool(path) for path, x in leaves)

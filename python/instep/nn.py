"""Megatron's layers and region mappings.

`group` is the tensor group, such as `mesh["tensor"]`; None is every replica. A layer draws the
weights that its counterpart in `torch.nn` would, and keeps this rank's part of them.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn._reduction import get_enum

from instep._base.native import core
from instep._parallel.tensor.layers import Column, Embedding, Row, check_divides
from instep._runtime import job
from instep._runtime.collectives import GroupLike, ordinals_of
from instep._runtime.mesh import Group

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "copy_to_region",
    "gather_from_region",
    "reduce_from_region",
    "scatter_to_region",
    "vocab_parallel_cross_entropy",
]


class ColumnParallelLinear(nn.Linear):
    """Each rank computes its part of the output features.

    With `fused=3`, the output is three projections side by side, such as query, key and value, and
    a rank holds its part of each. `heads`, if given, must divide among the ranks. Features
    that do not divide are padded with zeros, which `gather_output` and the loss leave out.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        gather_output: bool = False,
        fused: int = 1,
        heads: int | None = None,
        group: GroupLike = None,
        **device_and_dtype: Any,
    ) -> None:
        name, members = type(self).__name__, _group(group)
        if fused < 1 or out_features % (fused * (heads or 1)):
            raise ValueError(
                f"{name}: {out_features} outputs are not {fused} equal projections"
                f"{f' of {heads} heads' if heads else ''}."
            )
        if heads:
            check_divides(name, heads, "heads", members)
        if fused > 1:
            check_divides(name, out_features // fused, "features in a projection", members)
        super().__init__(in_features, out_features, bias, **device_and_dtype)
        Column(self, members, features=out_features, parts=fused, gathers=gather_output).install()


class RowParallelLinear(nn.Linear):
    """Each rank takes its part of the input features, and all get the whole output."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        input_is_parallel: bool = True,
        group: GroupLike = None,
        **device_and_dtype: Any,
    ) -> None:
        check_divides(type(self).__name__, in_features, "input features", _group(group))
        super().__init__(in_features, out_features, bias, **device_and_dtype)
        Row(self, _group(group), scatters=not input_is_parallel).install()


class VocabParallelEmbedding(nn.Embedding):
    """Each rank holds its part of the words. A ColumnParallelLinear head may share the weight."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        group: GroupLike = None,
        **device_and_dtype: Any,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, **device_and_dtype)
        Embedding(self, _group(group)).install()


def vocab_parallel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    vocab_size: int,
    group: GroupLike = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross entropy of logits [..., this rank's classes], in float32 or wider."""
    how = get_enum(reduction)
    return core.vocabulary_cross_entropy(
        logits, target, vocab_size, ignore_index, how, label_smoothing, ordinals_of(group)
    )


def copy_to_region(x: Tensor, group: GroupLike = None) -> Tensor:
    """`x`, with its gradient summed over the group."""
    return core.copy_to_region(x, ordinals_of(group))


def reduce_from_region(x: Tensor, group: GroupLike = None) -> Tensor:
    """The sum of all ranks' `x`. The gradient passes through."""
    return core.reduce_from_region(_leaving(x, group), ordinals_of(group))


def scatter_to_region(x: Tensor, dim: int = -1, group: GroupLike = None) -> Tensor:
    """This rank's part of `x` along `dim`. The gradient is gathered."""
    part = core.scatter_to_region(x, dim, ordinals_of(group))
    core.draw_apart(True, ordinals_of(group))
    return part


def gather_from_region(x: Tensor, dim: int = -1, group: GroupLike = None) -> Tensor:
    """All ranks' `x` along `dim`. The gradient is this rank's part."""
    return core.gather_from_region(_leaving(x, group), dim, ordinals_of(group))


def _leaving(x: Tensor, group: GroupLike) -> Tensor:
    """What follows is whole, so dropout must agree again."""
    core.draw_apart(False, ordinals_of(group))
    return core.leaving_region(x, ordinals_of(group))


def _group(group: GroupLike) -> Group:
    ordinals = tuple(ordinals_of(group) or range(job.world_size()))
    if job.ordinal() not in ordinals:
        raise ValueError(f"Replica {job.ordinal()} is not in the group {list(ordinals)}.")
    return Group(ordinals, ordinals.index(job.ordinal()))

"""fairscale's layers: its arguments, its initial weights and its state dicts.

Their shards know their places, so `instep.full_state_dict` and `instep.save` work on them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from instep._base.native import core
from instep._parallel.gradients import watch_shards
from instep._parallel.save_guard import sign_own_files
from instep._parallel.tensor.layers import check_divides
from instep._sharding.cutting import keep_share
from instep.model_parallel.initialize import model_group
from instep.model_parallel.mappings import (
    copy_to_model_parallel_region,
    gather_from_model_parallel_region,
    reduce_from_model_parallel_region,
    scatter_to_model_parallel_region,
)
from instep.model_parallel.utils import VocabUtility, ensure_divisibility

_Initializer = Callable[[Tensor], Any]


class VocabParallelEmbedding(nn.Module):
    """Each rank holds its part of the words."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,  # noqa: ARG002
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        init_method: _Initializer = nn.init.xavier_normal_,
    ) -> None:
        super().__init__()
        if max_norm is not None or scale_grad_by_freq or sparse:
            raise ValueError(
                "VocabParallelEmbedding cannot use max_norm, scale_grad_by_freq or sparse. "
                "Turn that off."
            )
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.weight, _ = _split_weight(self, (num_embeddings, embedding_dim), 0, init_method)
        self.num_embeddings_per_partition = len(self.weight)
        self.vocab_start_index, self.vocab_end_index = (
            VocabUtility.vocab_range_from_global_vocab_size(
                num_embeddings, model_group().rank, model_group().size
            )
        )

    def forward(self, input_: Tensor) -> Tensor:
        return core.vocabulary_embedding(
            input_, self.weight, self.num_embeddings, self.padding_idx, model_group().ordinals
        )


class ParallelEmbedding(nn.Module):
    """Each rank holds its part of every word's features."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        init_method: _Initializer = nn.init.xavier_normal_,
        keep_master_weight_for_test: bool = False,  # noqa: ARG002
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_idx
        self._options = max_norm, norm_type, scale_grad_by_freq, sparse
        self.weight, _ = _split_weight(self, (num_embeddings, embedding_dim), 1, init_method)
        self.embedding_dim_per_partition = self.weight.size(1)

    def forward(self, input_: Tensor) -> Tensor:
        own = F.embedding(input_, self.weight, self.padding_idx, *self._options)
        return gather_from_model_parallel_region(own)


class ColumnParallelLinear(nn.Module):
    """Each rank computes its part of each of `stride` equal runs of the output features."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        gather_output: bool = True,
        init_method: _Initializer = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.gather_output = gather_output
        self.weight, whole = _split_weight(
            self, (out_features, in_features), 0, init_method, stride
        )
        self.master_weight = whole if keep_master_weight_for_test else None
        self.output_size_per_partition = len(self.weight)
        self.bias = _share_of(torch.zeros(out_features), 0, stride) if bias else None

    def get_master_weight(self) -> Tensor:
        return gather_from_model_parallel_region(self.weight.detach().T).T

    def forward(self, input_: Tensor) -> Tensor:
        own = F.linear(copy_to_model_parallel_region(input_), self.weight, self.bias)
        return gather_from_model_parallel_region(own) if self.gather_output else own


class RowParallelLinear(nn.Module):
    """Each rank takes its part of the input features, and all get the whole output."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        init_method: _Initializer = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.input_is_parallel = input_is_parallel
        self.weight, whole = _split_weight(
            self, (out_features, in_features), 1, init_method, stride
        )
        self.master_weight = whole if keep_master_weight_for_test else None
        self.input_size_per_partition = self.weight.size(1)
        self.bias = nn.Parameter(torch.zeros(out_features)) if bias else None

    def get_master_weight(self) -> Tensor:
        return gather_from_model_parallel_region(self.weight.detach())

    def forward(self, input_: Tensor) -> Tensor:
        own = input_ if self.input_is_parallel else scatter_to_model_parallel_region(input_)
        output = reduce_from_model_parallel_region(F.linear(own, self.weight))
        return output if self.bias is None else output + self.bias


def _split_weight(
    layer: nn.Module, shape: tuple[int, int], dim: int, initialize: _Initializer, stride: int = 1
) -> tuple[nn.Parameter, Tensor]:
    """This rank's share, and the whole that it was cut from."""
    ensure_divisibility(shape[dim], stride)
    unit = ("rows", "columns")[dim]
    check_divides(f"{type(layer).__name__}'s weight", shape[dim] // stride, unit, model_group())
    whole = torch.empty(shape)
    initialize(whole)
    watch_shards([layer])  # So that clipping takes the whole gradient's norm.
    sign_own_files(layer)
    return _share_of(whole, dim, stride), whole


def _share_of(whole: Tensor, dim: int, stride: int) -> nn.Parameter:
    parameter = nn.Parameter(whole)
    if model_group().size > 1:
        keep_share(parameter, dim, model_group(), stride, on_host=True, bare=True)
    return parameter


def _initialize_affine_weight(
    weight: Tensor,
    out_features: int,
    in_features: int,
    per_partition_size: int,  # noqa: ARG001
    partition_dim: int,
    init_method: _Initializer,
    stride: int = 1,
    return_master_weight: bool = False,
) -> Tensor | None:
    """Fills `weight` with this rank's share. Layers that were derived from fairscale's call it."""
    whole = torch.empty(out_features, in_features, dtype=weight.dtype)
    init_method(whole)
    weight.detach().copy_(_share_of(whole, partition_dim, stride).detach())
    return whole if return_master_weight else None

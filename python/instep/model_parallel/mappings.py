"""Megatron's four mappings, along the last dimension. Dropout is left to the random tracker."""

from torch import Tensor

from instep._base.native import core
from instep.model_parallel.initialize import model_group


def copy_to_model_parallel_region(input_: Tensor) -> Tensor:
    return core.copy_to_region(input_, model_group().ordinals)


def reduce_from_model_parallel_region(input_: Tensor) -> Tensor:
    return core.reduce_from_region(input_, model_group().ordinals)


def scatter_to_model_parallel_region(input_: Tensor) -> Tensor:
    return core.scatter_to_region(input_, -1, model_group().ordinals)


def gather_from_model_parallel_region(input_: Tensor) -> Tensor:
    return core.gather_from_region(input_, -1, model_group().ordinals)

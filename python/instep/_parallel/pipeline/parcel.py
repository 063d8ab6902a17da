"""A nest of tensors, as the tensors and a description that can be sent ahead of them."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from instep._base.trees import map_leaves, map_parts

_PLAIN = bool, int, float, str


@dataclass(frozen=True)
class Blank:
    place: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


@dataclass(frozen=True)
class Description:
    nest: Any
    blanks: list[Blank]

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        return map_leaves(self.nest, Blank, lambda blank: tensors[blank.place])


def take_apart(nest: Any) -> tuple[Description, list[Tensor]]:
    """Other objects, such as a cache, are this stage's own, and become None."""
    blanks: list[Blank] = []
    tensors: list[Tensor] = []

    def is_leaf(part: Any) -> bool:
        return not (isinstance(part, Mapping | list | tuple) or dataclasses.is_dataclass(part))

    def blank(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf if isinstance(leaf, _PLAIN) else None
        blanks.append(Blank(len(blanks), tuple(leaf.shape), leaf.dtype, leaf.requires_grad))
        tensors.append(leaf)
        return blanks[-1]

    return Description(map_parts(nest, is_leaf, blank), blanks), tensors

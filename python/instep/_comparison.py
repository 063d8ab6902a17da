"""Compares one model's copies on different replicas."""

import hashlib
import itertools
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor, nn

from instep import _job
from instep._collectives import GroupLike, gather_objects, ordinals_of
from instep._layout import layout_of


def assert_replicas_equal(model: nn.Module, group: GroupLike = None) -> None:
    """Raises AssertionError, on every member, naming the first tensor whose bits differ.

    A shard is compared with those that hold the same part.
    """
    digests = [(name, _digest(tensor), _part(tensor)) for name, tensor in named_state(model)]
    if difference := _first_difference(digests, group):
        raise AssertionError(f"The replicas differ: {difference}.")


def check_built_alike(model: nn.Module, group: GroupLike) -> None:
    shapes = [(name, _describe(tensor), None) for name, tensor in named_state(model)]
    if difference := _first_difference(shapes, group):
        raise ValueError(f"parallelize: the replicas built different models: {difference}.")


def named_state(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(model.named_parameters(), model.named_buffers())


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _digest(tensor: Tensor) -> str:
    data = tensor.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{_describe(tensor)} with digest {hashlib.sha256(data.data).hexdigest()[:12]}"


def _part(tensor: Tensor) -> Hashable:
    layout = layout_of(tensor)
    return layout and layout.pieces


def _first_difference(facts: Sequence[tuple[str, str, Hashable]], group: GroupLike) -> str | None:
    """Each fact is a tensor's name, its description, and the part of it that is described."""
    ordinals = ordinals_of(group) or range(_job.world_size())
    everyones = gather_objects(facts, group)
    for row in itertools.zip_longest(*everyones, fillvalue=("a tensor", "missing", None)):
        firsts: dict[Hashable, tuple[int, str, str]] = {}
        for ordinal, (name, fact, part) in zip(ordinals, row, strict=True):
            first, first_name, first_fact = firsts.setdefault(part, (ordinal, name, fact))
            if (name, fact) != (first_name, first_fact):
                return (
                    f"{first_name} is {first_fact} on replica {first}, "
                    f"and {name} is {fact} on replica {ordinal}"
                )
    return None

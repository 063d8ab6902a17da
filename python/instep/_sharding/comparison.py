"""Compares one model's copies on different replicas, and makes them equal."""

import itertools
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor, nn

from instep._base.native import core
from instep._runtime import job
from instep._runtime.collectives import GroupLike, broadcast, gather_objects, ordinals_of
from instep._runtime.mesh import Group
from instep._sharding.layout import layout_of
from instep._sharding.shard import local_of


def assert_replicas_equal(model: nn.Module, group: GroupLike = None) -> None:
    """Raises AssertionError, on every member, naming the first tensor whose bits differ.

    A shard is compared with those that hold the same part.
    """
    digests = [(name, _digest(tensor), _part(tensor)) for name, tensor in named_state(model)]
    if difference := _first_difference(digests, group):
        raise AssertionError(f"The replicas differ: {difference}.")


def equalize(model: nn.Module, group: Group) -> None:
    """Gives every member the first one's parameters and buffers, but for its shards."""
    shapes = [(name, describe(tensor), None) for name, tensor in named_state(model)]
    if difference := _first_difference(shapes, group):
        raise ValueError(f"The replicas built different models: {difference}.")
    tensors = [x for _, x in named_state(model) if not x.is_meta and not _is_split(x, group)]
    take_first_replicas(tensors, group)


@torch.no_grad()
def take_first_replicas(tensors: list[Tensor], group: GroupLike) -> None:
    tensors = list(map(local_of, tensors))
    on_device = [tensor for tensor in tensors if not tensor.is_cpu]
    # The host's go one at a time, so that it never holds the model twice.
    for batch in [on_device, *([tensor] for tensor in tensors if tensor.is_cpu)]:
        for tensor, first in zip(batch, broadcast(batch, group=group), strict=True):
            tensor.copy_(first)
    job.sync()


def _is_split(tensor: Tensor, group: Group) -> bool:
    layout = layout_of(tensor)
    return layout is not None and group in layout.split_over


def named_state(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(model.named_parameters(), model.named_buffers())


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _digest(tensor: Tensor) -> str:
    checksum = core.checksum(local_of(tensor).cpu().resolve_conj().contiguous())
    return f"{describe(tensor)} with checksum {checksum:x}"


def _part(tensor: Tensor) -> Hashable:
    layout = layout_of(tensor)
    return layout and layout.pieces


def _first_difference(facts: Sequence[tuple[str, str, Hashable]], group: GroupLike) -> str | None:
    """Each fact is a tensor's name, its description, and the part of it that is described."""
    ordinals = ordinals_of(group) or range(job.world_size())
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

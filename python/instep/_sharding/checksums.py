"""Compares, by checksum, tensors that are meant to be equal on the replicas."""

import os
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from instep._base.native import core
from instep._runtime import job, rehearsal
from instep._runtime.collectives import GroupLike, broadcast_object, gather_objects, ordinals_of
from instep._sharding.shard import local_of

# Of a tensor's largest value, what unlike processors may round differently between two checks.
_ROUNDING = 1e-4
# A check takes a fraction of a step, and this bounds the work that drift can spoil.
_MOST_STEPS_BETWEEN_CHECKS = 1024

WEIGHT_CURE = (
    "Something gave it other values on each. Write to it on every replica alike, or before "
    "parallelize, and seed all replicas alike before you draw new weights."
)


def is_due(count: int) -> bool:
    return count & (count - 1) == 0 or count % _MOST_STEPS_BETWEEN_CHECKS == 0


@dataclass(frozen=True)
class Subject:
    """A tensor that must be equal on the replicas whose `part` is."""

    name: str
    tensor: Tensor
    cure: str
    part: Hashable = None
    # Tells it from tensors of the same name.
    owner: Hashable = None


def check(subjects: Iterable[Subject], when: str, group: GroupLike = None) -> None:
    """Raises on every member, if a tensor that all have named differs."""
    for subject, first, other in _differences(subjects, group):
        raise RuntimeError(
            f"The replicas have drifted apart: {when}, {subject.name} differs between replicas "
            f"{first} and {other}. {subject.cure}"
        )


def mend_rounding(subjects: Iterable[Subject]) -> None:
    """Makes equal, on all replicas, what differs only because their processors do."""
    if len(set(gather_objects(_processor()))) > 1:
        next(_differences(subjects, None), None)


def _processor() -> Hashable:
    return torch.backends.cpu.get_cpu_capability(), len(os.sched_getaffinity(0))


def _differences(
    subjects: Iterable[Subject], group: GroupLike
) -> Iterator[tuple[Subject, int, int]]:
    """Each with two replicas that it differs between. All members find the same."""
    if rehearsal.director:
        return
    own = {(x.owner, x.name): x for x in subjects if not x.tensor.is_meta}
    checksums = {key: (x.part, core.checksum(x.tensor)) for key, x in own.items()}
    processors, everyones = zip(*gather_objects((_processor(), checksums), group), strict=True)
    ordinals = ordinals_of(group) or range(job.world_size())
    for key in everyones[0]:
        if not all(key in each for each in everyones):
            continue
        firsts: dict[Hashable, int] = {}
        for rank, (part, checksum) in enumerate(each[key] for each in everyones):
            first = firsts.setdefault(part, rank)
            if checksum == everyones[first][key][1]:
                continue
            takes = ordinals[rank] == job.ordinal()
            are_unlike = processors[first] != processors[rank]
            if not (are_unlike and _take_if_close(local_of(own[key].tensor), first, takes, group)):
                yield own[key], ordinals[first], ordinals[rank]


def _take_if_close(tensor: Tensor, source: int, takes: bool, group: GroupLike) -> bool:
    """Sums follow the processor and its cores, so their last bits do. Returns if that was all."""
    own = tensor.detach().cpu()
    first = broadcast_object(own, source, group)
    is_close = not takes or (
        own.is_floating_point()
        and own.shape == first.shape
        and bool((own - first).abs().max() <= _ROUNDING * first.abs().max())
    )
    if takes and is_close:
        tensor.data.copy_(first)
    return all(gather_objects(is_close, group))

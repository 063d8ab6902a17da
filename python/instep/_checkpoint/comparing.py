"""Compares what the replicas hold, so that what is equal is written once and nothing is lost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from instep._checkpoint.encoding import Held
from instep._checkpoint.gathering import chunks_of
from instep._checkpoint.part import checksum_of
from instep._runtime import job
from instep._sharding.layout import Piece


@dataclass(frozen=True)
class Summary:
    """What a replica tells the others of a tensor."""

    whole_shape: tuple[int, ...]
    element_size: int
    is_alike: bool
    may_be_a_shard: bool
    checksums: dict[Piece, int]

    @staticmethod
    def of(held: Held, may_be_a_shard: bool) -> "Summary":
        layout = held.layout
        checksums = dict.fromkeys(layout.pieces, 0)
        if math.prod(group.size for group in layout.split_over) < job.world_size():
            chunks = zip(layout.pieces, chunks_of("", held, layout.pieces), strict=True)
            checksums = {piece: checksum_of(chunk.values) for piece, chunk in chunks}
        size = held.local.element_size()
        return Summary(layout.whole_shape, size, held.is_alike, may_be_a_shard, checksums)


# Of each replica, by the tensors' names.
Summaries = Sequence[dict[str, Summary]]


def first_holders(everyones: Summaries) -> dict[str, int]:
    """For each tensor that is free to differ: the first replica that holds the same as this one."""
    firsts: list[dict[str, int]] = [{} for _ in everyones]
    variants: dict[str, dict[tuple[int, ...], int]] = {}
    for ordinal, summaries in enumerate(everyones):
        for name, summary in summaries.items():
            if summary.is_alike:
                continue
            known = variants.setdefault(name, {})
            firsts[ordinal][name] = known.setdefault(tuple(summary.checksums.values()), ordinal)
            if len(known) > 1 and summary.may_be_a_shard:
                raise ValueError(
                    f"{name} differs between replicas {min(known.values())} and {ordinal} and may "
                    "be a copy of a shard, which could never be made whole again. Pass the module "
                    "or the optimizer itself, or whole tensors such as instep.full_state_dict "
                    'gives, or save each replica\'s own with writers="each".'
                )
    return firsts[job.ordinal()]


def share_out(everyones: Summaries) -> dict[str, list[Piece]]:
    """The pieces of parameters and of their state that this replica writes.

    Each goes to the least loaded of those that hold it, who must all hold the same.
    """
    _check_same_tensors(everyones)
    loads = [0] * len(everyones)
    share: dict[str, list[Piece]] = {}
    for name, first in everyones[0].items():
        holders: dict[tuple[tuple[int, ...], tuple[int, ...]], dict[int, Piece]] = {}
        for ordinal, summaries in enumerate(everyones if first.is_alike else ()):
            for piece in summaries[name].checksums:
                holders.setdefault((piece.start, piece.shape), {})[ordinal] = piece
        for (_, shape), pieces in holders.items():
            sums = {everyones[each][name].checksums[piece]: each for each, piece in pieces.items()}
            if len(sums) > 1:
                raise _different(name, *sorted(sums.values())[:2])
            writer = min(pieces, key=loads.__getitem__)
            loads[writer] += math.prod(shape) * first.element_size
            if writer == job.ordinal():
                share.setdefault(name, []).append(pieces[writer])
    return share


def _check_same_tensors(everyones: Summaries) -> None:
    first, *others = (
        {(name, each.whole_shape) for name, each in summaries.items() if each.is_alike}
        for summaries in everyones
    )
    for ordinal, other in enumerate(others, 1):
        if other != first:
            raise _different(min(first ^ other)[0], 0, ordinal)


def _different(name: str, one: int, other: int) -> ValueError:
    return ValueError(
        f"A checkpoint holds one model, and replicas {one} and {other} differ in {name}. If each "
        'trains its own, as in K-fold, give each a path of its own and writers="each". If they '
        "should be equal, pass the same objects on all, and train them under instep.parallelize."
    )

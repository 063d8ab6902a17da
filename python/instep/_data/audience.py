"""Who is to get the same batches, and how a source divides itself among them."""

import enum
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from instep._base.trees import map_leaves
from instep._runtime import job, rehearsal
from instep._runtime.collectives import broadcast_object
from instep._runtime.mesh import BATCH_AXES, Group, Mesh, group_along

# Replicas talk once for this many batches, since each time waits for the device.
ROUND = 8


class Division(enum.StrEnum):
    """Which replicas' sources hold data of their own."""

    WHOLE = "whole"
    BY_DATA_RANK = "by data rank"
    BY_ORDINAL = "by ordinal"


@dataclass(frozen=True)
class Audience:
    data: Group
    # For each data rank, the replicas that share its batches.
    teams: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(mesh: Mesh) -> "Audience":
        data = group_along(mesh, *BATCH_AXES)
        groups = mesh.groups_along(*(axis for axis in BATCH_AXES if axis in mesh.axes))
        return Audience(data, tuple(zip(*groups, strict=True)))

    @property
    def peers(self) -> tuple[int, ...]:
        return self.teams[self.data.rank]

    def readers(self, division: Division) -> list[int]:
        """The replicas whose batches count."""
        if division == Division.WHOLE:
            return [0]
        if division == Division.BY_DATA_RANK:
            return [team[0] for team in self.teams]
        return list(range(job.world_size()))

    def division_of(self, labels: Sequence[Hashable]) -> Division | None:
        """By ordinal, the labels are equal where the data is. None if that follows no axis."""
        kinds = len(set(labels))
        if kinds == 1:
            return Division.WHOLE
        peers_agree = all(labels[each] == labels[team[0]] for team in self.teams for each in team)
        # In a rehearsal, some replicas only repeat what others say.
        if (peers_agree and kinds == len(self.teams)) or rehearsal.director:
            return Division.BY_DATA_RANK
        return Division.BY_ORDINAL if kinds == len(labels) else None

    def from_first_peer(self, batches: Iterable[Any]) -> Iterator[Any]:
        """The first peer's batches, on all. Each reads its own too, for the side effects."""
        if len(self.peers) == 1:
            yield from batches
            return
        remaining, ready = iter(batches), [None] * ROUND
        while len(ready) == ROUND:
            ready = broadcast_object(read(remaining, ROUND), group=self.peers)
            yield from ready


def read(batches: Iterator[Any], count: int) -> list[Any]:
    """Copies, since a source may fill one buffer again, and a view would be sent with its base."""
    return [
        map_leaves(batch, Tensor, lambda x: torch.clone(x) if x.is_cpu else x)
        for _, batch in zip(range(count), batches, strict=False)
    ]


def undecidable(evidence: str) -> ValueError:
    return ValueError(
        f"loader cannot tell whether this data is already split among the replicas: {evidence}. "
        "If every replica has all of it, pass already_split=False. If each has its part, by "
        'mesh["data"].rank, pass already_split=True.'
    )

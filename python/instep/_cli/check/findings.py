"""What each replica of a check has recorded, and all of that together."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from instep._cli.check.machines import Slice

T = TypeVar("T")


class Piece(NamedTuple):
    text: str
    # How many replicas meet in it.
    party_size: int
    # What the pieces before it have left on the device.
    held_bytes: int
    # Under SPMD, the op and line of each call, and then words for an unknown one. Otherwise empty.
    places: list[str]


@dataclass
class Program:
    digest: int
    pieces: list[Piece]
    runs: int
    # The one that ended it.
    line: str
    input_bytes: int
    new_output_bytes: int
    # Of the arrays that are alive while it runs, and are not its inputs.
    other_bytes: int
    # As in advice::Work, by the names of `Peaks`.
    flops: dict[str, float]
    traffic_bytes: float
    # The kind, the size of the group, the bytes that a member gives, and the line.
    collectives: list[tuple[str, int, int, str]]
    # Under SPMD, the size and description of each large array that no device holds only a part of.
    whole_arrays: list[tuple[int, str]]
    replicas: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.pieces = [Piece(*each) for each in self.pieces]


@dataclass
class Observations:
    # How often each line got a placeholder.
    reads: dict[str, int]
    recompilations: list[str]
    differences: dict[str, int]
    # By "op at line".
    fallbacks: dict[str, int]
    steps: int
    # None if the script came to an end of its own.
    stopped_at: str | None
    withheld: list[str]
    notes: list[str]
    # The `shard=` of each call of `parallelize`.
    shardings: list[str | None]
    # How many numbers those models have.
    weights: int


@dataclass
class Record(Observations):
    programs: list[dict[str, Any]]


@dataclass
class Findings(Observations):
    slice: Slice
    replicas: list[int]
    failure: str | None
    programs: list[Program]

    @staticmethod
    def merge(target: Slice, records: dict[int, Record], failure: str | None) -> "Findings":
        """A count is that of the replica which has the highest."""
        programs: dict[int, Program] = {}
        for ordinal, record in records.items():
            for own in (Program(**fields) for fields in record.programs):
                known = programs.setdefault(own.digest, own)
                known.runs = max(known.runs, own.runs)
                known.other_bytes = max(known.other_bytes, own.other_bytes)
                known.replicas = _union([known.replicas, [ordinal]])
        each = records.values()
        return Findings(
            slice=target,
            replicas=list(records),
            failure=failure,
            programs=list(programs.values()),
            reads=_highest(record.reads for record in each),
            recompilations=_union(record.recompilations for record in each),
            differences=_highest(record.differences for record in each),
            fallbacks=_highest(record.fallbacks for record in each),
            steps=max((record.steps for record in each), default=0),
            stopped_at=next((record.stopped_at for record in each if record.stopped_at), None),
            withheld=_union(record.withheld for record in each),
            notes=_union(record.notes for record in each),
            shardings=_union(record.shardings for record in each),
            weights=max((record.weights for record in each), default=0),
        )


def _union(lists: Iterable[list[T]]) -> list[T]:
    return list(dict.fromkeys(item for items in lists for item in items))


def _highest(tables: Iterable[dict[str, int]]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for table in tables:
        counts |= {key: max(count, counts.get(key, 0)) for key, count in table.items()}
    return counts

"""Shares out batches that can only be read in order, whether they come split or not."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from instep._data.audience import ROUND, Audience, Division, read, undecidable
from instep._data.digests import Overlap, digests_of_leaves
from instep._data.draws import Draws, States, private_states, seed_from
from instep._data.indices import length_of
from instep._data.last_step import LastStep
from instep._data.position import Epoch
from instep._runtime import job, rehearsal
from instep._runtime.collectives import broadcast_object, gather_objects

_Batches = list[Any]


def is_read_once(source: Iterable[Any]) -> bool:
    """An iterator may start over in its `__iter__`, as prefetchers do, unless that does nothing."""
    if not isinstance(source, Iterator):
        return False
    code = getattr(type(source).__iter__, "__code__", None)
    return code is None or code.co_code == (lambda self: self).__code__.co_code


def _opened(source: Iterable[Any]) -> Iterator[Any]:
    """A loop over its own iterator would call `__iter__` again, and start such a one over."""
    return map(next, itertools.repeat(iter(source)))


class Stream:
    def __init__(
        self,
        source: Iterable[Any],
        draws: Draws,
        audience: Audience,
        drop_last: bool,
        division: Division | None,
        is_certain: bool,
    ) -> None:
        """Without a division, the first batches show it. Later ones may overturn one that is not
        certain."""
        self._source, self._draws, self._audience = source, draws, audience
        self._last_step = None if drop_last else LastStep(audience.data, source)
        self._overlap = None if is_certain or rehearsal.director else Overlap()
        self.division = division
        self._lengths = gather_objects(length_of(source))
        self._batches_tried = 0
        if division is None and None not in self._lengths:
            self._try_some_batches()  # The length depends on it, and one replica may ask alone.

    def _try_some_batches(self) -> None:
        start = broadcast_object(self._draws.states())
        _, tried = self._find_division(start, *self._open_at(start))
        if is_read_once(self._source):
            self._source = itertools.chain(tried, self._source)
        else:
            self._batches_tried = len(tried)

    def _open_at(self, start: States) -> tuple[Iterator[Any], _Batches]:
        with self._draws.lent(dict(start)):
            batches = _opened(self._source)
            return batches, read(batches, ROUND)

    def __len__(self) -> int:
        steps, rest = divmod(self._total(), self._audience.data.size)
        has_last = self._last_step is not None and not self._last_step.joins_the_one_before
        return steps + (rest > 0 and has_last)

    def _total(self) -> int:
        if self.division is None or None in self._lengths:
            raise TypeError("This loader's data has no length.")
        return sum(self._lengths[each] or 0 for each in self._audience.readers(self.division))

    def batches(self, epoch: Epoch, taken_by_each: bool) -> Generator[Any, None, None]:
        """`taken_by_each` says that the position counts the batches of the source."""
        steps = self._alone(epoch) if job.world_size() == 1 else self._together(epoch)
        if taken_by_each and self.division == Division.WHOLE:
            epoch.taken //= self._audience.data.size
        # What has no indices can be skipped only by reading it.
        for batch in itertools.islice(steps, epoch.taken * (job.world_size() > 1), None):
            epoch.taken += 1
            yield batch
        epoch.finish()

    def _alone(self, epoch: Epoch) -> Iterator[Any]:
        is_resumed, epoch.start = epoch.start is not None, epoch.start or self._draws.states()
        with self._rewound(epoch.start) if is_resumed else contextlib.nullcontext():
            batches = _opened(self._source)
            for _ in itertools.islice(batches, epoch.taken):
                pass
        return batches

    def _rewound(self, start: States) -> contextlib.AbstractContextManager[None]:
        self._draws.set_own(start)
        return self._draws.lent({key: x for key, x in start.items() if isinstance(key, str)})

    def _together(self, epoch: Epoch) -> Iterator[Any]:
        is_reader = self.division != Division.WHOLE or job.ordinal() == 0

        def open_source() -> tuple[States, Iterator[Any], _Batches]:
            start = epoch.start or self._draws.states()
            batches = _opened(self._source if is_reader else ())
            return start, batches, read(batches, ROUND)

        lent: States = {}
        if epoch.start is None:
            # Only under equal seeds do equal sources give equal batches.
            is_common = self.division in (None, Division.WHOLE)
            (epoch.start, batches, first), lent = self._draws.together(open_source, is_common)
        else:
            with self._rewound(epoch.start):
                _, batches, first = open_source()
        if self.division is None:
            batches, first = self._find_division(epoch.start, batches, first)
        if self.division == Division.WHOLE and job.ordinal() != 0:
            batches, first = iter(()), []
        private = lent | private_states(seed_from(epoch.start))
        return self._steps(self._rounds(batches, first, private))

    def _find_division(
        self, start: States, batches: Iterator[Any], first: _Batches
    ) -> tuple[Iterator[Any], _Batches]:
        """Returns what to go on with, as it may have opened the source again."""
        digests = tuple(map(digests_of_leaves, first))
        labels = gather_objects((self._lengths[job.ordinal()], digests))
        division = self._audience.division_of(labels)
        if division == Division.BY_ORDINAL:
            raise undecidable("tensor peers get other batches from it")
        if division is None:
            raise undecidable("some replicas get the same batches from it, and others do not")
        is_constant = len(digests) > 1 and len(set(digests)) == 1
        if division == Division.WHOLE and is_constant and self._audience.data.size > 1:
            raise undecidable("its first batches are all the same")
        if division == Division.BY_DATA_RANK and _have_a_part_in_common([x for _, x in labels]):
            # That part is drawn from the equal seeds, unless the rest is noise that they miss.
            batches, first = (batches, []) if is_read_once(self._source) else self._open_at(start)
            if not all(gather_objects(tuple(map(digests_of_leaves, first)) == digests)):
                raise undecidable("one part of its batches is the same on all, and another is not")
        self.division = division
        return batches, first

    def _rounds(self, batches: Iterator[Any], some: _Batches, host: States) -> Iterator[_Batches]:
        """Once the source has ended, they are empty."""
        count = 0
        while len(some) == ROUND:
            count += ROUND
            yield some
            with self._draws.lent(host):
                some = read(batches, ROUND)
        tried, self._batches_tried = self._batches_tried, 0
        is_reader = self.division != Division.WHOLE or job.ordinal() == 0
        if is_reader and tried and count + len(some) + tried == self._lengths[job.ordinal()]:
            raise ValueError(
                "loader: this data can be read only once, and its first batches went on finding "
                "out whether it is split. Pass already_split=True or False."
            )
        yield some
        yield from itertools.repeat([])

    def _steps(self, rounds: Iterator[_Batches]) -> Iterator[Any]:
        rest: _Batches = []
        before: _Batches = []
        has_rest = None not in self._lengths and self._total() % self._audience.data.size
        for batch in self._full_steps(rounds, rest):
            if self._last_step:
                self._last_step.note(batch)
                if has_rest and not before:
                    self._last_step.rows_in(batch)  # Better now than at the epoch's end.
            yield from before
            before = [batch]
        yield from self._last_step.own_batches(before, rest) if rest and self._last_step else before

    def _full_steps(self, rounds: Iterator[_Batches], pool: _Batches) -> Iterator[Any]:
        """Ranks keep their own batches while all have some. From there on they pool them."""
        assert self.division is not None
        data, readers = self._audience.data, self._audience.readers(self.division)
        is_pooling = self.division == Division.WHOLE
        for some in rounds:
            counts = self._counts(some, readers)
            kept = 0 if is_pooling else min(counts.values())
            if kept:
                sources = [each for each in readers if each in self._audience.peers]
                yield from _in_turns(
                    dict.fromkeys(sources, kept), some[:kept], self._audience.peers
                )
            surplus = {each: count - kept for each, count in counts.items()}
            pool += _in_turns(surplus, some[kept:], None)
            is_pooling |= kept < ROUND
            while len(pool) >= data.size:
                yield pool[data.rank]
                del pool[: data.size]
            if max(counts.values()) < ROUND:
                break
        self._overlap = None

    def _counts(self, some: _Batches, readers: list[int]) -> dict[int, int]:
        overlap = self._overlap if len(readers) > 1 else None
        rows = overlap.rows_of(some) if overlap and job.ordinal() in readers[:2] else []
        notes = gather_objects((len(some), rows))
        if overlap and overlap.is_beyond_chance(*(notes[each][1] for each in readers[:2])):
            raise undecidable("the replicas get the same samples, each in an order of its own")
        return {each: notes[each][0] for each in readers}


def _have_a_part_in_common(everyones: list[tuple[tuple[bytes, ...], ...]]) -> bool:
    """Such as the labels of samples to which each adds its own noise. Constants say nothing."""
    parts = [list(zip(*batches, strict=False)) for batches in everyones]
    return not rehearsal.director and any(
        len(set(by_replica)) == 1 and len(set(by_replica[0])) > 2
        for by_replica in zip(*parts, strict=False)
    )


def _in_turns(counts: dict[int, int], own: _Batches, group: tuple[int, ...] | None) -> _Batches:
    """The batches of the replicas that have some to give: the first of each, then the second."""
    ranks = group or range(job.world_size())
    given = [broadcast_object(own, ranks.index(each), group) for each in counts if counts[each]]
    turns = range(max(map(len, given), default=0))
    return [batches[turn] for turn in turns for batches in given if turn < len(batches)]

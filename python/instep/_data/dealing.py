"""Deals a DataLoader's indices, so that each replica loads its own samples alone."""

import itertools
from collections import deque
from collections.abc import Iterator, Sized
from typing import Any, cast

import torch
from torch.utils.data import BatchSampler, DataLoader

from instep._data.audience import Audience
from instep._data.draws import Draws, States, private_states, seed_from, seeded
from instep._data.indices import batches_of, indices_in, with_keys
from instep._data.last_step import spans
from instep._data.position import Epoch
from instep._runtime import job
from instep._runtime.collectives import broadcast_object

# The first replica samples this many at once. It does not depend on the layout, so nor do draws.
_SAMPLES_DRAWN_AT_ONCE = 65536
_KEYS_DIGESTED = 1024

_Keys = list[Any]


def can_deal(source: DataLoader[Any], ranks: int, drop_last: bool) -> bool:
    """Items that it does not batch must be loaded before the last few can be shared."""
    batches = batches_of(source)
    divides = isinstance(batches, Sized) and len(batches) % ranks == 0
    return _is_batched(source) or drop_last or divides or ranks == 1


def _is_batched(source: DataLoader[Any]) -> bool:
    return source.batch_sampler is not None or isinstance(source.sampler, BatchSampler)


class Dealer:
    """Only the first replica samples, so the replicas need not agree on a seed."""

    def __init__(
        self, source: DataLoader[Any], draws: Draws, audience: Audience, drop_last: bool
    ) -> None:
        self._source, self._draws, self._audience = source, draws, audience
        self._batches = batches_of(source)
        self._is_batched = _is_batched(source)
        self._drops_rest = drop_last or not self._is_batched
        self._queue = _Queue()
        self._loader = with_keys(source, self._queue)
        # Workers that persist take one seed, in the first epoch.
        self.has_seeded_workers = False

    def __len__(self) -> int:
        ranks = self._audience.data.size
        if self._drops_rest:
            return len(self._batches) // ranks
        if type(self._batches) is not BatchSampler:
            return -(-len(self._batches) // ranks)
        samples = len(cast(Sized, self._batches.sampler))
        steps, rest = divmod(samples, self._batches.batch_size * ranks)
        return steps + (rest >= ranks)

    def batches(self, epoch: Epoch) -> Iterator[Any]:
        generator = (self._source.generator or torch.default_generator).clone_state()
        is_resumed = epoch.start is not None
        steps = self._steps(self._regrouped(self._open(epoch), epoch.taken))
        seed = seed_from(epoch.start, self._audience.data.rank)
        if is_resumed or job.world_size() > 1:
            generator.manual_seed(seed)  # Each data rank's workers draw their own numbers.
        self._loader.generator = generator
        sizes: deque[int] = deque()
        loaded = self._load(steps, sizes, seed, epoch.taken)
        # Peers load ahead, and so have counted what the first one's batches hold.
        for batch in self._audience.from_first_peer(loaded):
            epoch.taken += sizes.popleft()
            yield batch
        epoch.finish()

    def _load(
        self, steps: Iterator[list[_Keys]], sizes: deque[int], seed: int, place: int
    ) -> Iterator[Any]:
        """The DataLoader gets its keys from a queue, since the sampler's talk must stay outside."""
        keys = self._queue.keys = deque()
        workers = self._loader.num_workers
        lead = 1 + workers * (self._loader.prefetch_factor or 0)
        places: deque[int] = deque()
        batches = None
        while True:
            for step in itertools.islice(steps, max(0, lead - len(keys))):
                own = step[self._audience.data.rank]
                keys.append(own if self._is_batched else own[0])
                places.append(place)
                sizes.append(sum(map(len, step)))
                place += sizes[-1]
            if not places:
                return
            if batches is None:
                batches = iter(self._loader)
            batch_seed = seed_from(seed, places.popleft())
            if workers or job.world_size() == 1:
                yield next(batches)
                continue
            with seeded(batch_seed):
                batch = next(batches)
            yield batch

    def _open(self, epoch: Epoch) -> Iterator[_Keys]:
        """The epoch's keys in the first replica's order, on every replica."""
        is_first = job.ordinal() == 0
        own = self._sampled() if is_first else iter(())

        def draw_first() -> tuple[States, list[_Keys]]:
            if not (self._source.persistent_workers and self.has_seeded_workers):
                # A DataLoader draws its workers' seed before its order.
                torch.empty((), dtype=torch.int64, device="cpu").random_(
                    generator=self._source.generator
                )
            return self._draws.states(), _window(own)

        if epoch.start is None:
            opening, _ = self._draws.together(draw_first, from_first=True)
        else:
            self._draws.set_own(epoch.start)
            with self._draws.lent({k: x for k, x in epoch.start.items() if isinstance(k, str)}):
                opening = epoch.start, _window(own)
        self.has_seeded_workers = True
        epoch.start, window = broadcast_object(opening)
        first = itertools.islice(itertools.chain.from_iterable(window), _KEYS_DIGESTED)
        saved, epoch.order = epoch.order, seed_from(indices_in(list(first)))
        if saved not in (None, epoch.order) and epoch.taken:
            raise ValueError(
                "The loader's sampler gives another order than in the saved epoch, so resuming "
                "would repeat some samples and skip others. Call its set_epoch as before, or let "
                "it draw from a torch.Generator, or pass it to save and load with a state_dict."
            )
        return self._windows(own, window, private_states(seed_from(epoch.start)))

    def _windows(self, own: Iterator[_Keys], window: list[_Keys], host: States) -> Iterator[_Keys]:
        yield from window
        while sum(map(len, window)) >= _SAMPLES_DRAWN_AT_ONCE:
            before = self._draws.own_states()
            with self._draws.lent(host):
                window = _window(own)
            first_before, after, window = broadcast_object(
                (before, self._draws.own_states(), window)
            )
            if before == first_before:
                self._draws.set_own(dict(enumerate(after)))
            yield from window

    def _sampled(self) -> Iterator[_Keys]:
        if type(self._batches) is BatchSampler:  # Batched later, to resume with any batch size.
            samples = iter(self._batches.sampler)
            while some := list(itertools.islice(samples, 1024)):
                yield some
        else:
            for keys in self._batches:
                yield list(keys) if self._is_batched else [keys]

    def _regrouped(self, sampled: Iterator[_Keys], skip: int) -> Iterator[_Keys]:
        """The epoch's batches, less the first `skip` samples."""
        if type(self._batches) is BatchSampler:
            samples = itertools.islice(itertools.chain.from_iterable(sampled), skip, None)
            yield from BatchSampler(samples, self._batches.batch_size, self._batches.drop_last)
            return
        for batch in sampled:
            if skip < len(batch):
                yield batch[skip:]
            skip = max(0, skip - len(batch))

    def _steps(self, batches: Iterator[_Keys]) -> Iterator[list[_Keys]]:
        """For each step, a batch for each rank."""
        ranks = self._audience.data.size
        last: list[_Keys] = []
        while len(step := list(itertools.islice(batches, ranks))) == ranks:
            if last:
                yield last
            last = step
        if self._drops_rest or not step:
            yield from [last] if last else []
        elif type(self._batches) is BatchSampler:
            yield from _evenly(last, step, ranks)
        else:
            yield from _without_mixing(last, step, ranks)


class _Queue:
    """Stands as a sampler. It ends when it finds no key waiting."""

    def __init__(self) -> None:
        self.keys: deque[Any] = deque()

    def __iter__(self) -> Iterator[Any]:
        keys = self.keys
        while keys:
            yield keys.popleft()


def _window(sampled: Iterator[_Keys]) -> list[_Keys]:
    window, count = [], 0
    for keys in sampled:
        window.append(keys)
        if (count := count + len(keys)) >= _SAMPLES_DRAWN_AT_ONCE:
            break
    return window


def _evenly(last: list[_Keys], rest: list[_Keys], ranks: int) -> list[list[_Keys]]:
    """An epoch's last steps, from its last full one, if it has any, and the batches after that."""
    samples = list(itertools.chain(*rest))
    if len(samples) < ranks:  # Too few for a step of their own.
        return [_divide([*itertools.chain(*last), *samples], ranks)]
    return [step for step in (last, _divide(samples, ranks)) if step]


def _without_mixing(last: list[_Keys], rest: list[_Keys], ranks: int) -> list[list[_Keys]]:
    """Likewise, for a sampler that chooses what goes together, as by task or by length."""
    for kept, batches in ([last], rest), ([], last + rest):
        counts, wanted = list(map(len, batches)), -(-len(batches) // ranks) * ranks
        if sum(counts) >= wanted:
            pieces = [batches[i][start:end] for i, (start, end) in spans(counts, wanted)]
            steps = [pieces[first : first + ranks] for first in range(0, wanted, ranks)]
            return [step for step in (*kept, *steps) if step]
    return _evenly(last, rest, ranks)  # Single samples cannot be cut.


def _divide(samples: _Keys, ranks: int) -> list[_Keys]:
    if len(samples) < ranks:
        raise ValueError(
            f"loader: {len(samples)} samples are too few for {ranks} replicas. "
            "Use more data or fewer replicas."
        )
    ends = [len(samples) * rank // ranks for rank in range(ranks + 1)]
    return [samples[start:end] for start, end in itertools.pairwise(ends)]

"""Feeds each replica its share of the data."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, cast

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from instep import _job
from instep._collectives import all_reduce, gather_objects
from instep._mesh import Group, Mesh, group_along
from instep._position import Epoch, Position
from instep._structure import move

# Replicas talk once for this many steps, since each time waits for the device.
_STEPS_DEALT_AT_ONCE = 1024
_STEPS_AGREED_AT_ONCE = 8

_Batch = list[Any]


def loader(data_loader: Iterable[Any], mesh: Mesh) -> "Loader":
    """Wraps a DataLoader, so that each replica gets its own batches, already on the device.

    Every replica takes the same number of steps. A dataset with indices is dealt out in the first
    replica's order, each sample once. Any other iterable must split itself, and all replicas stop
    when one runs out.
    """
    return Loader(data_loader, group_along(mesh, "data"))


class Loader:
    def __init__(self, source: Iterable[Any], group: Group) -> None:
        if not isinstance(source, Iterable):
            raise TypeError(f"loader takes a DataLoader, not {type(source).__name__}.")
        self._position = Position(source)
        # A lone replica deals too, so that its position means the same to any number of them.
        self._is_dealt = _can_deal(source) and (_job.world_size() > 1 or type(source) is DataLoader)
        if self._is_dealt:
            source = _dealt(cast(DataLoader[Any], source), group, self._position)
        self._source = source
        self._ranks = None if self._is_dealt else group.size
        # A schedule that is built from the length must be the same on every replica.
        self._shortest = None if self._is_dealt or _job.world_size() == 1 else _shortest(source)

    def __len__(self) -> int:
        if self._shortest is None:
            return len(cast(Sized, self._source))
        if self._shortest < 0:
            raise TypeError("This loader's data has no length.")
        return self._shortest

    def __iter__(self) -> Iterator[Any]:
        device = _job.device()
        epoch = self._position.open_epoch()
        batches = self._dealt(epoch) if self._is_dealt else self._replayed(epoch)
        # Steps run in the background, so this loads and uploads a batch while the last one trains.
        return (move(batch, device) for batch in batches)

    def state_dict(self) -> dict[str, Any]:
        """The position in the current epoch."""
        return self._position.state_dict() | {"ranks": self._ranks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next iteration yields the rest of the saved epoch."""
        self.check_state(state)
        self._position.load_state_dict(state)

    def check_state(self, state: dict[str, Any]) -> None:
        self._position.check_state(state)
        if state["taken"] and state["ranks"] != self._ranks:
            raise ValueError(
                "The loader's data splits itself among replicas, so it resumes only on as many as "
                "saved it. Leave the loader out of load, to start its epoch again."
            )

    def _dealt(self, epoch: Epoch) -> Iterator[Any]:
        source = cast(DataLoader[Any], self._source)
        generator = source.generator
        if epoch.start is not None:
            # The saved run has already drawn this epoch's seed for the workers.
            source.generator = (generator or torch.default_generator).clone_state()
        try:
            return _counted(iter(source), epoch, epoch.ahead.popleft)
        finally:
            source.generator = generator

    def _replayed(self, epoch: Epoch) -> Iterator[Any]:
        """What has no indices can be skipped only by reading it."""
        with self._position.at_start(epoch):
            batches = iter(self._source)
            if _job.world_size() > 1:
                batches = _while_all_have_one(batches)
            for _ in itertools.islice(batches, epoch.taken):
                pass
        return _counted(batches, epoch, lambda: 1)


def _counted(batches: Iterator[Any], epoch: Epoch, size: Callable[[], int]) -> Iterator[Any]:
    for batch in batches:
        epoch.taken += size()
        yield batch
    epoch.start, epoch.taken = None, 0


def _can_deal(source: Iterable[Any]) -> bool:
    if not isinstance(source, DataLoader) or isinstance(source.dataset, IterableDataset):
        return False
    samplers = source.sampler, getattr(source.batch_sampler, "sampler", None)
    return not any(isinstance(sampler, DistributedSampler) for sampler in samplers)


def _shortest(source: Iterable[Any]) -> int:
    """Negative if some replica's has no length."""
    try:
        length = len(cast(Sized, source))
    except TypeError:
        length = -1
    return int(all_reduce(torch.tensor(length, device="cpu"), "min"))


def _while_all_have_one(batches: Iterator[Any]) -> Iterator[Any]:
    agreed = _STEPS_AGREED_AT_ONCE
    while agreed == _STEPS_AGREED_AT_ONCE:
        ready = list(itertools.islice(batches, _STEPS_AGREED_AT_ONCE))
        agreed = int(all_reduce(torch.tensor(len(ready), device="cpu"), "min"))
        yield from ready[:agreed]


def _dealt(source: DataLoader[Any], group: Group, position: Position) -> DataLoader[Any]:
    dealer = _Dealer(source, group, position)
    sampling: dict[str, Any] = {"batch_sampler": dealer}
    if source.batch_sampler is None:
        sampling = {"sampler": dealer, "batch_size": None}
    kept = (
        "num_workers", "collate_fn", "timeout", "worker_init_fn", "multiprocessing_context",
        "generator", "prefetch_factor", "persistent_workers", "in_order",
    )  # fmt: skip
    return DataLoader(source.dataset, **sampling, **{name: getattr(source, name) for name in kept})


class _Dealer:
    """Deals a sampler's batches to the ranks in turn.

    Only the first replica samples, so the replicas need not agree on a seed.
    """

    def __init__(self, source: DataLoader[Any], group: Group, position: Position) -> None:
        self._batches: Any = (
            source.sampler if source.batch_sampler is None else source.batch_sampler
        )
        self._group = group
        self._position = position
        self._is_batched = source.batch_sampler is not None
        # Items that the loader does not batch cannot be divided.
        self._drops_rest = source.batch_sampler is None or getattr(
            self._batches, "drop_last", False
        )

    def __len__(self) -> int:
        ranks = self._group.size
        if self._drops_rest:
            return len(self._batches) // ranks
        if type(self._batches) is not BatchSampler:
            return -(-len(self._batches) // ranks)
        steps, rest = divmod(
            len(cast(Sized, self._batches.sampler)), self._batches.batch_size * ranks
        )
        return steps + (rest >= ranks)

    def __iter__(self) -> Iterator[Any]:
        return self._deal(self._position.epoch)

    def _deal(self, epoch: Epoch) -> Iterator[Any]:
        steps = self._steps(epoch.taken) if _job.ordinal() == 0 else iter(())
        with self._position.at_start(epoch):
            ready = list(itertools.islice(steps, _STEPS_DEALT_AT_ONCE))
        while True:
            dealt = gather_objects(ready)[0] if _job.world_size() > 1 else ready
            for step in dealt:
                epoch.ahead.append(sum(map(self._size, step)))
                yield step[self._group.rank]
            if len(dealt) < _STEPS_DEALT_AT_ONCE:
                return
            ready = list(itertools.islice(steps, _STEPS_DEALT_AT_ONCE))

    def _size(self, batch: Any) -> int:
        return len(batch) if self._is_batched else 1

    def _untaken(self, skip: int) -> Iterator[Any]:
        """The epoch's batches, less the first `skip` samples."""
        batches = self._batches
        if type(batches) is BatchSampler:
            samples = itertools.islice(batches.sampler, skip, None)
            skip, batches = 0, BatchSampler(samples, batches.batch_size, batches.drop_last)
        for batch in batches:
            if skip < self._size(batch) or not skip:
                yield list(batch)[skip:] if skip else batch
            skip = max(0, skip - self._size(batch))

    def _steps(self, skip: int) -> Iterator[list[_Batch]]:
        """For each step, a batch for each rank."""
        ranks, batches = self._group.size, self._untaken(skip)
        last: list[_Batch] = []
        while True:
            step = list(itertools.islice(batches, ranks))
            if len(step) < ranks:
                break
            if last:
                yield last
            last = step
        if not self._drops_rest and step:
            rest = list(itertools.chain(*step))
            if len(rest) < ranks:
                rest = [*itertools.chain(*last), *rest]  # Too few for a step of their own.
            elif last:
                yield last
            last = _divide(rest, ranks)
        if last:
            yield last


def _divide(samples: _Batch, ranks: int) -> list[_Batch]:
    if len(samples) < ranks:
        raise ValueError(
            f"loader: {len(samples)} samples are too few for {ranks} replicas. "
            "Use more data or fewer replicas."
        )
    ends = [len(samples) * rank // ranks for rank in range(ranks + 1)]
    return [samples[start:end] for start, end in itertools.pairwise(ends)]

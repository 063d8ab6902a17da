"""Feeds each replica its share of the data."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any, cast

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from instep import _job
from instep._collectives import all_reduce, gather_objects
from instep._mesh import Group, Mesh, group_along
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
        self._is_dealt = _job.world_size() > 1 and _can_deal(source)
        self._source = _dealt(cast(DataLoader[Any], source), group) if self._is_dealt else source

    def __len__(self) -> int:
        return len(cast(Sized, self._source))

    def __iter__(self) -> Iterator[Any]:
        device = _job.device()
        in_step = self._is_dealt or _job.world_size() == 1
        batches = self._source if in_step else _while_all_have_one(iter(self._source))
        # Steps run in the background, so this loads and uploads a batch while the last one trains.
        return (move(batch, device) for batch in batches)


def _can_deal(source: Iterable[Any]) -> bool:
    if not isinstance(source, DataLoader) or isinstance(source.dataset, IterableDataset):
        return False
    samplers = source.sampler, getattr(source.batch_sampler, "sampler", None)
    return not any(isinstance(sampler, DistributedSampler) for sampler in samplers)


def _while_all_have_one(batches: Iterator[Any]) -> Iterator[Any]:
    agreed = _STEPS_AGREED_AT_ONCE
    while agreed == _STEPS_AGREED_AT_ONCE:
        ready = list(itertools.islice(batches, _STEPS_AGREED_AT_ONCE))
        agreed = int(all_reduce(torch.tensor(len(ready), device="cpu"), "min"))
        yield from ready[:agreed]


def _dealt(source: DataLoader[Any], group: Group) -> DataLoader[Any]:
    dealer = _Dealer(source, group)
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

    def __init__(self, source: DataLoader[Any], group: Group) -> None:
        self._batches: Any = (
            source.sampler if source.batch_sampler is None else source.batch_sampler
        )
        self._group = group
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
        steps = self._steps() if _job.ordinal() == 0 else iter(())
        count = _STEPS_DEALT_AT_ONCE
        while count == _STEPS_DEALT_AT_ONCE:
            dealt = gather_objects(list(itertools.islice(steps, count)))[0]
            count = len(dealt)
            yield from (step[self._group.rank] for step in dealt)

    def _steps(self) -> Iterator[list[_Batch]]:
        """For each step, a batch for each rank."""
        ranks, batches = self._group.size, iter(self._batches)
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

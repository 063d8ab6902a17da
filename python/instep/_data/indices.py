"""Tells whether a DataLoader's sampler or dataset is already split among the replicas."""

import copy
import functools
import heapq
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    default_collate,
)

from instep._base.trees import leaves_of
from instep._data.audience import Audience, Division, undecidable
from instep._data.digests import digest_of, digests_of_leaves
from instep._data.draws import Draws, seed_host, seeded
from instep._runtime.collectives import broadcast_object, gather_objects

_INDICES_COMPARED = 16384
_SAMPLES_COMPARED = 6
# Of such samples only the labels can be compared, and those say little.
_NOISY_SAMPLES_COMPARED = 64


def goes_by_indices(source: Iterable[Any]) -> bool:
    """Whether it is a DataLoader that yields a batch for each that its sampler gives."""
    if not isinstance(source, DataLoader) or isinstance(source.dataset, IterableDataset):
        return False
    methods = "__iter__", "__len__", "_get_iterator"
    is_plain = all(getattr(type(source), name) is getattr(DataLoader, name) for name in methods)
    return is_plain and not isinstance(sampler_of(source), Iterator)


def batches_of(source: DataLoader[Any]) -> Any:
    """What gives the keys of each batch, or else each key that is loaded alone."""
    return source.sampler if source.batch_sampler is None else source.batch_sampler


def sampler_of(source: DataLoader[Any]) -> Any:
    batches = batches_of(source)
    return batches.sampler if type(batches) is BatchSampler else batches


def with_keys(source: DataLoader[Any], keys: Iterable[Any], **changes: Any) -> DataLoader[Any]:
    """A copy that loads those in place of its sampler's, in their order."""
    twin = copy.copy(source)
    name = "sampler" if source.batch_sampler is None else "batch_sampler"
    vars(twin).update({name: keys, "_iterator": None, "in_order": True}, **changes)
    return twin


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except TypeError:
        return None


def find_division(
    source: DataLoader[Any], draws: Draws, audience: Audience
) -> tuple[Division, bool]:
    """Also says whether the samplers prove it, which a few samples cannot."""
    with draws.lent(broadcast_object(draws.states())):
        batches, indices = _first_keys(source)
    sampler = getattr(batches_of(source), "sampler", batches_of(source))
    rank = sampler.rank if isinstance(sampler, DistributedSampler) else None
    size = length_of(source.dataset)
    expected = (length_of(batches_of(source)) or 0) * len(indices) / max(len(batches), 1)
    is_over_all = size is not None and expected > 0.9 * size and len(set(indices)) == len(indices)
    sizes, ranks, orders, are_over_all = zip(
        *gather_objects((size, rank, indices, is_over_all)), strict=True
    )
    if len(set(ranks)) > 1:
        return _known(audience.division_of(ranks)), True
    if len(set(sizes)) == 1:
        if len(set(map(frozenset, orders))) > 1 and not all(are_over_all):
            return _division_by_sampler(orders, audience), True
        batches = broadcast_object(_pairs_among(batches, _NOISY_SAMPLES_COMPARED))
    division = _division_by_dataset(source, batches, audience)
    if division != Division.WHOLE:
        _check_subsets(source)
    if division == Division.WHOLE and audience.data.size > 1 and batches:
        _check_collator(source, batches[0])
    return division, False


def _pairs_among(keys: Sequence[Any], count: int) -> list[Any]:
    """Neighbours from all over, since the labels of sorted data would tell distant ones apart."""
    firsts = range(0, len(keys), 2 * max(1, len(keys) // count))
    return [each for first in firsts for each in keys[first : first + 2]][:count]


def _first_keys(source: DataLoader[Any]) -> tuple[list[Any], tuple[Hashable, ...]]:
    """The keys of an epoch's first batches, and the indices in them. The sampler stays put."""
    sampler, is_batched = sampler_of(source), source.batch_sampler is not None
    if type(sampler) in (SequentialSampler, RandomSampler) and isinstance(
        sampler.data_source, Sized
    ):
        # Any order of these has all the indices, and a shuffle of a billion takes long.
        indices = range(len(sampler.data_source))
        spread = _pairs_among(indices, _NOISY_SAMPLES_COMPARED)
        if type(batches := batches_of(source)) is not BatchSampler:
            return spread, tuple(spread)
        size = batches.batch_size if source.batch_sampler is not None else 1
        return [list(indices[first : first + size]) for first in spread], tuple(spread)
    try:
        twin = copy.deepcopy(batches_of(source), {id(source.dataset): source.dataset})
    except (TypeError, RuntimeError):  # It holds a lock or a file, say.
        twin = batches_of(source)
    drawn, seen = [], []
    for keys in twin:
        drawn.append(list(keys) if is_batched else keys)
        seen += indices_in(drawn[-1])
        if len(seen) >= _INDICES_COMPARED:
            break
    return drawn, tuple(seen)


def indices_in(keys: Any) -> list[Hashable]:
    keys = keys.tolist() if hasattr(keys, "tolist") else keys
    listed = keys if isinstance(keys, list) else [keys]
    plain = (key.tolist() if hasattr(key, "tolist") else key for key in listed)
    return [key if isinstance(key, int | str) else digest_of(leaves_of(key)) for key in plain]


def _division_by_sampler(orders: tuple[tuple[Hashable, ...], ...], audience: Audience) -> Division:
    labels = list(map(frozenset, orders))
    if _overlap(set(labels)):
        raise undecidable("its samplers give the replicas other indices, with some in common")
    return _known(audience.division_of(labels))


def _division_by_dataset(source: DataLoader[Any], keys: list[Any], audience: Audience) -> Division:
    if source.batch_sampler is not None:
        keys = [batch[:1] for batch in keys]
    division, steady = _compare_samples(source, _pairs_among(keys, _SAMPLES_COMPARED), audience)
    if division != Division.WHOLE or audience.data.size == 1 or steady is None:
        return division
    division, steady = _compare_samples(source, keys, audience)
    if division == Division.WHOLE and steady is not None:
        # Where all but the labels is noise, two halves of the data may look alike.
        pairs = list(zip(steady[::2], steady[1::2], strict=False))
        if 4 * sum(first != second for first, second in pairs) < max(len(pairs), 1):
            raise undecidable("its dataset gives other values each time it is asked for a sample")
    return division


def _compare_samples(
    source: DataLoader[Any], keys: list[Any], audience: Audience
) -> tuple[Division, list[list[bytes | None]] | None]:
    """If they have noise, it also returns what is steady in the first replica's."""
    steady = _steady_parts(source, keys, copy.copy)
    dataset = source.dataset
    subset = digest_of(dataset.indices) if isinstance(dataset, Subset) else None
    facts = gather_objects((length_of(dataset), subset, steady))
    # What is noise on one replica may come out the same on another by chance.
    leaves = [list(itertools.chain(*each[2])) for each in facts]
    noisy = {place for each in leaves for place, leaf in enumerate(each) if leaf is None}
    labels = [
        (*each[:2], *(leaf for place, leaf in enumerate(own) if place not in noisy))
        for each, own in zip(facts, leaves, strict=True)
    ]
    return _known(audience.division_of(labels)), facts[0][2] if noisy else None


def _check_subsets(source: DataLoader[Any]) -> None:
    """Those that overlap in one dataset are no split, but a `random_split` under other seeds."""
    subset: Any = source.dataset
    if not all(gather_objects(isinstance(subset, Subset) and len(subset) > 0)):
        return
    lowest = frozenset(heapq.nsmallest(_INDICES_COMPARED, map(int, subset.indices)))
    everyones = gather_objects((length_of(subset.dataset), lowest))
    sizes, parts = map(set, zip(*everyones, strict=True))
    if len(sizes) > 1 or not _overlap(parts):
        return
    keys: list[Any] = sorted(everyones[0][1])[:_SAMPLES_COMPARED]
    keys = keys if source.batch_sampler is None else [[key] for key in keys]
    whole = with_keys(source, keys, dataset=subset.dataset)
    steady = gather_objects(_steady_parts(whole, keys, copy.copy))
    if all(each == steady[0] for each in steady):
        raise undecidable(
            "the replicas hold other subsets of one dataset, with samples in common, as "
            "random_split gives unless all pass it a generator of one seed"
        )


def _overlap(parts: set[frozenset[Hashable]]) -> bool:
    """Fewer repeats may only fill the parts evenly."""
    return sum(map(len, parts)) - len(frozenset().union(*parts)) >= len(parts)


def _check_collator(source: DataLoader[Any], batch: Any) -> None:
    if source.batch_sampler is None or source.collate_fn is default_collate:
        return
    collate = copy.copy(source.collate_fn)  # It may count its calls.
    everyones = gather_objects(_steady_parts(source, [batch], collate)[0])
    if any(None not in part and len(set(part)) > 1 for part in zip(*everyones, strict=False)):
        raise undecidable("its collate_fn gives the replicas different batches of the same samples")


def _steady_parts(
    source: DataLoader[Any], keys: list[Any], collate: Callable[[Any], Any]
) -> list[list[bytes | None]]:
    """Loads twice. For each key, the digests of its leaves, or None for those that are noise."""
    # As it would be loaded: a dataset may need a worker, or not survive a fork once it is used.
    probe = with_keys(
        source,
        [*keys[:1], *keys, *keys],
        collate_fn=functools.partial(_describe_and_reseed, collate),
        num_workers=min(source.num_workers, 1),
        persistent_workers=False,
        pin_memory=False,
        generator=None,
    )
    with seeded(0):
        loaded = list(probe)[1:]
    return [
        [x if x == y else None for x, y in itertools.zip_longest(*pair)]
        for pair in zip(loaded[: len(keys)], loaded[len(keys) :], strict=True)
    ]


def _describe_and_reseed(collate: Callable[[Any], Any], samples: Any) -> tuple[bytes, ...]:
    digests = digests_of_leaves(collate(samples))
    seed_host(0)  # For the next key, whatever a worker was seeded with.
    return digests


def _known(division: Division | None) -> Division:
    if division is None:
        raise undecidable("some replicas have the same data, and they are not the tensor peers")
    return division

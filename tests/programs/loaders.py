"""Loaders as people write them. For `instep run --replicas 4`."""

import itertools
import random

import numpy as np
import torch
from common import error_of, folder, record
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Sampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

import instep

MESHES = {"data": {"data": 4}, "both": {"data": 2, "tensor": 2}, "tensor": {"tensor": 4}}
COUNT = 23


class Noisy(Dataset):
    """A sample is its index, and numbers from each of the host's generators."""

    def __init__(self, count=COUNT, own_generator=False):
        self.count = count
        self.generator = random.Random() if own_generator else random

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        noise = torch.rand((), dtype=float).item(), self.generator.random(), np.random.rand()
        return index, torch.tensor(noise, dtype=float)


class Stream(IterableDataset):
    def __init__(self, items, shuffle=None):
        self.items, self.shuffle = list(items), shuffle

    def __iter__(self):
        items = list(self.items)
        if self.shuffle:
            self.shuffle(items)
        worker = get_worker_info()
        for item in items[worker.id :: worker.num_workers] if worker else items:
            yield item, torch.rand(3)


class SizedStream(Stream):
    def __len__(self):
        return len(self.items)


class Prefetcher:
    """An iterator that starts over."""

    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.rest = iter(self.batches)
        return self

    def __next__(self):
        return next(self.rest)


class Labelled(Noisy):
    """All but its label is noise."""

    def __getitem__(self, index):
        return torch.tensor(index + self.generator.random() / 2), index % 3 == 0


class Strided(Sampler):
    def __init__(self, rank, size):
        self.indices = range(rank, COUNT, size)

    def __iter__(self):
        return iter(self.indices)

    def __len__(self):
        return len(self.indices)


class PrivateShuffle(Strided):
    def __iter__(self):
        return iter(random.Random().sample(self.indices, len(self)))


class Tenths(DataLoader):
    def __iter__(self):
        for index, noise in super().__iter__():
            yield index, noise / 10 + 5


def masking(samples):
    index, noise = default_collate(samples)
    return index, noise * (torch.rand(noise.shape) < 0.5) + random.Random().random()


def of_distinct_samples(samples):
    assert len({index for index, _ in samples}) == len(samples)
    return default_collate(samples)


def of_labelled(samples):
    values, labels = default_collate(samples)
    return values.long(), labels[:, None]


def rows(indices):
    return [(i, torch.tensor([i / 2])) for i in indices]


def batches_of(indices, size=3):
    return list(DataLoader(rows(indices), size))


# Each is given its data rank and their number.
SOURCES = {
    "a collator that masks": lambda *_: DataLoader(Noisy(), 2, shuffle=True, collate_fn=masking),
    "workers": lambda *_: DataLoader(Noisy(), 2, True, collate_fn=masking, num_workers=2),
    "persistent workers": lambda *_: DataLoader(
        Noisy(), 2, True, num_workers=1, persistent_workers=True
    ),
    "a dataset with its own generator": lambda *_: DataLoader(Noisy(own_generator=True), 2),
    "a sampler with its own generator": lambda *_: DataLoader(
        Noisy(), 2, sampler=PrivateShuffle(0, 1)
    ),
    "a generator for each replica": lambda *_: DataLoader(
        Noisy(), 2, True, generator=torch.Generator().manual_seed(instep.ordinal())
    ),
    "a weighted sampler": lambda *_: DataLoader(
        Noisy(), 2, sampler=WeightedRandomSampler([1.0] * COUNT, COUNT, replacement=False)
    ),
    "batches that are listed": lambda *_: DataLoader(
        Noisy(), batch_sampler=[list(range(i, min(i + 5, COUNT))) for i in range(0, COUNT, 5)]
    ),
    "a batch sampler as the sampler": lambda *_: DataLoader(
        torch.utils.data.TensorDataset(torch.arange(COUNT), torch.zeros(COUNT, 1)),
        None,
        sampler=BatchSampler(range(COUNT), 2, False),
    ),
    "a dataset of batches": lambda *_: DataLoader(batches_of(range(COUNT), 5), None),
    "a collator that takes no sample twice": lambda *_: DataLoader(
        Noisy(), 7, collate_fn=of_distinct_samples
    ),
    "noise and two classes": lambda *_: DataLoader(
        Labelled(own_generator=True), 2, collate_fn=of_labelled
    ),
    "an iterator that starts over": lambda *_: Prefetcher(batches_of(range(COUNT), 2)),
    "a split stream that draws": lambda r, n: DataLoader(Stream(range(r, COUNT, n)), 1),
    "a subclass": lambda *_: Tenths(Noisy(), 2, shuffle=True),
    "a list": lambda *_: batches_of(range(COUNT)),
    "a stream": lambda *_: DataLoader(Stream(range(COUNT), random.shuffle), 2),
    "a stream of single samples": lambda *_: DataLoader(Stream(range(COUNT))),
    "a stream with a length": lambda *_: DataLoader(SizedStream(range(COUNT)), 2),
    "a stream with workers": lambda *_: DataLoader(Stream(range(COUNT)), 2, num_workers=2),
    "a sampler split by rank": lambda r, n: DataLoader(Noisy(), 2, sampler=Strided(r, n)),
    "a sampler split by ordinal": lambda *_: DataLoader(
        Noisy(), 2, sampler=Strided(instep.ordinal(), 4)
    ),
    "a subset for each rank": lambda r, n: DataLoader(Subset(Noisy(), range(r, COUNT, n)), 2, True),
    "a slice for each rank": lambda r, n: DataLoader(rows(range(r, COUNT, n)), 2, shuffle=True),
    "a list for each rank": lambda r, n: batches_of(range(r, COUNT, n)),
    "streams of other lengths": lambda r, n: DataLoader(
        Stream(range(r, r + 1) if r < n - 1 else range(r, COUNT)), 2
    ),
}


def mesh_of(layout):
    mesh = instep.Mesh(**MESHES[layout])
    return mesh, *((mesh["data"].rank, mesh["data"].size) if "data" in mesh.axes else (0, 1))


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def host_draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def listed(batches):
    return [[part.tolist() for part in batch] for batch in batches]


def two_epochs(name, layout, seed):
    mesh, *place = mesh_of(layout)
    seed_all(seed)
    try:
        batches = instep.loader(SOURCES[name](*place), mesh)
        epochs = [listed(batches) for _ in range(2)]
    except ValueError as error:
        return {"error": str(error)}
    try:
        length = len(batches)
    except TypeError:
        length = None
    return {"epochs": epochs, "length": length, "draws": host_draws()}


def every_source():
    seeds = {"equal": 0, "unequal": instep.ordinal()}
    cases = itertools.product(SOURCES, MESHES, seeds)
    return {(name, mesh, kind): two_epochs(name, mesh, seeds[kind]) for name, mesh, kind in cases}


def default_distributed_sampler():
    sampler = DistributedSampler(range(16), instep.world_size(), instep.ordinal())
    batches = instep.loader(DataLoader(range(16), 2, sampler=sampler), mesh_of("both")[0])
    epochs = []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        epochs.append([batch.tolist() for batch in batches])
    return epochs


def eagers_order():
    found = {}
    for name in "a subclass", "a stream", "a weighted sampler":
        seed_all(3)
        source = SOURCES[name]()
        vars(source)["dataset"] = source.dataset if name == "a stream" else rows(range(COUNT))
        expected = [i for batch in source for i in batch[0].tolist()]
        seed_all(3)
        found[name] = expected, [x.tolist() for x, _ in instep.loader(source, mesh_of("data")[0])]
    return found


def long_epoch():
    generator = torch.Generator().manual_seed(0)
    source = DataLoader(torch.arange(140_000), 5000, True, generator=generator)
    batches = instep.loader(source, mesh_of("data")[0])
    return [torch.cat([x.cpu() for x in batches]) for _ in range(2)], generator.get_state()


def refusals():
    mesh, rank, _ = mesh_of("both")

    class Images(Noisy):
        def __getitem__(self, index):
            return torch.tensor(self.generator.random())

    sources = {
        "constant": [torch.ones(2)] * 4,
        "shuffled apart": DataLoader(
            Stream(range(64), lambda x: random.Random().shuffle(x)), 4, collate_fn=first_parts
        ),
        "stream by ordinal": batches_of(range(instep.ordinal(), 24, 4)),
        "overlapping samplers": DataLoader(range(12), 2, sampler=range(4 * rank, 4 * rank + 8)),
        "all noise": DataLoader(Images(own_generator=True), 2),
    }
    found = {}
    for name, source in sources.items():
        error = error_of(lambda: list(instep.loader(source, mesh)))  # noqa: B023
        counts = [len(list(instep.loader(source, mesh, already_split=x))) for x in (False, True)]
        found[name] = error, counts
    return found


def shuffled_apart():
    stream = Stream(range(5000), lambda items: random.Random().shuffle(items))
    source = DataLoader(stream, 16, collate_fn=first_parts)
    return error_of(lambda: list(itertools.islice(instep.loader(source, mesh_of("data")[0]), 64)))


def look_alikes():
    mesh, rank, size = mesh_of("data")

    class Augmented(Dataset):
        """Its labels are sorted, so that they are the same in every rank's part."""

        def __len__(self):
            return 12

        def __getitem__(self, index):
            return torch.tensor(index * size + rank + random.Random().random() / 2), index // 2

    class NoisyStream(IterableDataset):
        def __iter__(self):
            return ((random.Random().random(), index) for index in range(64))

    repeated = [index % 8 for index in range(32)]
    random.Random(rank).shuffle(repeated)
    sources = {
        "a split dataset with noise": DataLoader(Augmented(), 2),
        "a collator that splits": DataLoader(range(32), 8, collate_fn=lambda x: x[rank::size]),
        "a whole stream with noise": DataLoader(NoisyStream(), 2),
        "repeats that are shuffled apart": list(torch.tensor(repeated).split(2)),
    }
    return {name: error_of(lambda x=x: list(instep.loader(x, mesh))) for name, x in sources.items()}


def a_generator_in_parts():
    batches = instep.loader(iter(batches_of(range(72))), mesh_of("data")[0])
    return [i for _ in range(4) for x, _ in itertools.islice(batches, 2) for i in x.tolist()]


def an_iterator_that_is_left_early():
    batches = instep.loader(Prefetcher(batches_of(range(72))), mesh_of("data")[0])
    return [listed(itertools.islice(batches, 2)) for _ in range(2)]


def tasks_stay_apart():
    found = []
    for counts in [3, 4, 2, 3, 5], [3, 3, 3, 3, 1]:
        tasks = [list(range(100 * task, 100 * task + count)) for task, count in enumerate(counts)]
        batches = instep.loader(DataLoader(range(500), batch_sampler=tasks), mesh_of("data")[0])
        found.append((tasks, [batch.tolist() for batch in batches], len(batches)))
    return found


def first_parts(samples):
    return torch.tensor([sample[0] for sample in samples])


def batches_that_cannot_be_cut():
    mesh = mesh_of("both")[0]
    graphs = [{"nodes": torch.full((5, 2), i), "edges": torch.zeros(2, 7)} for i in range(5)]
    dropped = [int(x["nodes"][0, 0]) for x in instep.loader(graphs, mesh, drop_last=True)]
    return error_of(lambda: next(iter(instep.loader(graphs, mesh)))), dropped


def one_pass_sources():
    mesh = mesh_of("data")[0]

    class Once(SizedStream):
        def __iter__(self):
            while self.items:
                yield self.items.pop(), torch.zeros(1)

        def __len__(self):
            return 80

    generated = listed(instep.loader(iter(batches_of(range(60))), mesh))
    return generated, listed(instep.loader(DataLoader(Once(range(80)), 2), mesh, False))


def resumed():
    found = {}
    names = "a collator that masks", "a stream", "a subclass", "a subset for each rank"
    for name, taken in itertools.product((*names, "persistent workers"), (2, 6)):
        mesh, *place = mesh_of("both")

        def make(name=name, mesh=mesh, place=place):
            source = SOURCES[name](*place)
            if name == "a collator that masks":
                source.collate_fn = default_collate
            return instep.loader(source, mesh)

        def indices_unless_in_process(batches, name=name):
            return [batch[: 1 if name == "persistent workers" else 2] for batch in listed(batches)]

        seed_all(1)
        batches, path = make(), folder() / f"{name}-{taken}"
        epoch = iter(batches)
        for _ in itertools.islice(epoch, taken):
            host_draws()
        instep.save(path, loader=batches)
        unbroken = indices_unless_in_process(itertools.chain(epoch, batches))
        seed_all(2)
        instep.load(path, loader=(batches := make()))
        found[name, taken] = unbroken, indices_unless_in_process(itertools.chain(batches, batches))
    return found


if __name__ == "__main__":
    cases = every_source, default_distributed_sampler, eagers_order, long_epoch, refusals
    cases += shuffled_apart, batches_that_cannot_be_cut, one_pass_sources, resumed
    cases += look_alikes, a_generator_in_parts, tasks_stay_apart
    cases += (an_iterator_that_is_left_early,)
    record(cases, instep.ordinal())

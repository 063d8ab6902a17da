import collections
import dataclasses
import random
import types

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import instep
from support import launch_by

Pair = collections.namedtuple("Pair", "tensor word")


@dataclasses.dataclass(frozen=True)
class Record:
    tensor: torch.Tensor


def epochs(source, count=1, **axes):
    wrapped = instep.loader(source, instep.Mesh(**(axes or {"data": instep.world_size()})))
    result = [[batch.tolist() for batch in wrapped] for _ in range(count)]
    assert all(len(epoch) == len(wrapped) for epoch in result)
    return result


@pytest.mark.parametrize("samples", [3, 12, 13, 15, 20, 22, 23, 24, 25, 26])
def test_each_epoch_has_each_sample_once_in_equal_steps(samples):
    def work():
        generator = torch.Generator().manual_seed(instep.ordinal())
        return epochs(DataLoader(range(samples), 4, shuffle=True, generator=generator), count=3)

    by_epoch = list(zip(*launch_by("threads", work, replicas=3), strict=True))
    for epoch in by_epoch:
        assert len({len(batches) for batches in epoch}) == 1
        assert all(1 <= len(batch) <= 5 for batches in epoch for batch in batches)
        assert sorted(x for batches in epoch for batch in batches for x in batch) == [
            *range(samples)
        ]
    assert by_epoch[0] != by_epoch[1]


def test_drop_last_keeps_one_shape():
    dealt = launch_by("threads", epochs, DataLoader(range(11), 2, drop_last=True), replicas=2)
    assert dealt == [[[[0, 1], [4, 5]]], [[[2, 3], [6, 7]]]]


def test_an_epoch_longer_than_one_deal_with_workers():
    def work():
        return epochs(DataLoader(range(4100), 2, num_workers=1))[0]

    first, second = instep.launch(work, replicas=2)
    assert (len(first), first[-1], second[-1]) == (1025, [4096, 4097], [4098, 4099])


def test_tensor_peers_get_the_same_batches_and_data_peers_others():
    dealt = launch_by(
        "threads", lambda: epochs(DataLoader(range(4), 2), data=2, tensor=2), replicas=4
    )
    assert dealt == [[[[0, 1]]]] * 2 + [[[[2, 3]]]] * 2


def test_a_distributed_sampler_is_not_split_again():
    def work():
        sampler = DistributedSampler(range(8), 2, instep.ordinal(), shuffle=False)
        return epochs(DataLoader(range(8), 2, sampler=sampler))[0]

    assert launch_by("threads", work, replicas=2) == [[[0, 2], [4, 6]], [[1, 3], [5, 7]]]


def test_sources_of_different_lengths_pool_their_batches():
    def work():
        return epochs(torch.arange(3 + 2 * instep.ordinal()) + 10 * instep.ordinal())[0]

    assert launch_by("threads", work, replicas=2) == [[0, 1, 2, 13], [10, 11, 12, 14]]


def test_streams_of_different_lengths_train_on_all_and_stop_together():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.ones(19 + 6 * instep.ordinal(), 3))

    def work():
        mesh = instep.Mesh(data=2)
        model = instep.parallelize(torch.nn.Linear(3, 1), mesh)
        optimizer, steps = torch.optim.SGD(model.parameters(), 0.1), 0
        for x in instep.loader(DataLoader(Stream()), mesh, already_split=True):
            model(x).sum().backward()
            optimizer.step()
            steps += 1
        instep.assert_replicas_equal(model)
        return steps

    assert launch_by("threads", work, replicas=2) == [22, 22]


def test_evaluation_counts_each_sample_once():
    def work():
        total, count = torch.zeros((), device=instep.device()), 0
        for x in instep.loader(DataLoader(torch.arange(23.0), 4), instep.Mesh(data=2)):
            total, count = total + x.sum(), count + len(x)
        return instep.global_mean(total, count).item()

    assert launch_by("threads", work, replicas=2) == [11.0, 11.0]


def test_too_few_samples_are_refused():
    with pytest.raises(instep.ReplicaError, match="2 samples are too few for 3 replicas"):
        launch_by("threads", epochs, DataLoader(range(2), 4), replicas=3)


def test_a_batch_keeps_its_structure():
    x = torch.ones(2)
    batch = types.MappingProxyType(
        {"pair": Pair(x, "word"), "list": [Record(x), "text"], "packed": pack_sequence([x, x[:1]])}
    )
    [moved] = instep.loader([batch], instep.Mesh(data=1))
    assert isinstance(moved, types.MappingProxyType)
    assert (moved["pair"].word, moved["list"][1]) == ("word", "text")
    assert all(
        y.is_xla for y in (moved["pair"].tensor, moved["list"][0].tensor, moved["packed"].data)
    )
    assert moved["packed"].batch_sizes.is_cpu
    assert batch["list"][0].tensor.is_cpu


def test_a_random_split_under_other_seeds_is_refused_however_small():
    def work():
        generator = torch.Generator().manual_seed(instep.ordinal())
        part, _ = torch.utils.data.random_split(range(40), [20, 20], generator)
        with pytest.raises(ValueError, match="random_split gives unless all pass it a generator"):
            instep.loader(DataLoader(part, 4), instep.Mesh(data=2))
        own = range(100 * instep.ordinal(), 100 * instep.ordinal() + 40)
        return epochs(DataLoader(torch.utils.data.Subset(own, part.indices), 20))[0][0]

    first, second = launch_by("shared memory", work, replicas=2)
    assert max(first) < 40 < min(second)


class Shuffler:
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return 16

    def __iter__(self):
        if isinstance(self.source, torch.Generator):
            return iter(torch.randperm(16, generator=self.source).tolist())
        return iter(self.source.sample(range(16), 16))


def resumed_in_second_epoch(make_source):
    first, second = (
        instep.loader(
            DataLoader(range(16), 2, sampler=Shuffler(make_source())), instep.Mesh(data=1)
        )
        for _ in range(2)
    )
    list(first)
    next(rest := iter(first))
    second.load_state_dict(first.state_dict())
    return [[batch.tolist() for batch in each] for each in (rest, second)]


def test_a_sampler_with_a_generator_of_its_own_resumes_or_raises():
    unbroken, resumed = resumed_in_second_epoch(lambda: torch.Generator().manual_seed(0))
    assert resumed == unbroken
    with pytest.raises(ValueError, match="another order than in the saved epoch"):
        resumed_in_second_epoch(lambda: random.Random(0))

"""`instep.loader` on processes, through tests/programs/loaders.py."""

import itertools

import pytest
import torch
from loaders import COUNT, MESHES, SOURCES
from torch.utils.data import DataLoader

from program_support import run_program

TEAMS = {"data": [[0], [1], [2], [3]], "both": [[0, 1], [2, 3]], "tensor": [[0, 1, 2, 3]]}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_program("loaders.py", tmp_path_factory.mktemp("loaders"), replicas=4)


def runs_of(results, name, seeds=("equal", "unequal")):
    for layout, kind in itertools.product(MESHES, seeds):
        runs = [each[name, layout, kind] for each in results["every_source"]]
        assert "error" not in runs[0], f"{layout}, {kind}: {runs[0]['error']}"
        yield layout, runs


@pytest.mark.parametrize("name", SOURCES)
def test_peers_get_one_batch_and_data_replicas_each_sample_once(results, name):
    for layout, runs in runs_of(results, name):
        for team in TEAMS[layout]:
            assert all(runs[peer]["epochs"] == runs[team[0]]["epochs"] for peer in team), layout
        for epoch in zip(*(runs[team[0]]["epochs"] for team in TEAMS[layout]), strict=True):
            assert sorted(i for own in epoch for x, _ in own for i in x) == [*range(COUNT)], layout
            assert len({*map(len, epoch)} | {run["length"] for run in runs} - {None}) == 1, layout
            assert all(len(x) == len(noise) > 0 for own in epoch for x, noise in own)


@pytest.mark.parametrize("name", SOURCES)
def test_equally_seeded_generators_stay_equal(results, name):
    for layout, runs in runs_of(results, name, ["equal"]):
        assert len({run["draws"] for run in runs}) == 1, layout


@pytest.mark.parametrize("name", ["a dataset with its own generator", "persistent workers"])
def test_no_two_samples_get_the_same_noise(results, name):
    for layout, runs in runs_of(results, name):
        epochs = [epoch for team in TEAMS[layout] for epoch in runs[team[0]]["epochs"]]
        noises = [x for epoch in epochs for _, batch in epoch for noise in batch for x in noise]
        assert len(set(noises)) == 2 * COUNT * 3, layout


def test_a_subclass_keeps_its_iteration(results):
    for _, runs in runs_of(results, "a subclass"):
        assert all(5 <= x < 5.1 for _, batch in runs[0]["epochs"][0] for row in batch for x in row)


def test_data_that_is_split_stays_with_its_rank(results):
    runs = [each["a sampler split by rank", "both", "equal"] for each in results["every_source"]]
    assert [[x for x, _ in run["epochs"][0][:2]] for run in runs[::2]] == [
        [[0, 2], [4, 6]],
        [[1, 3], [5, 7]],
    ]


def test_a_sampler_over_all_replicas_gives_peers_one_batch_and_follows_its_epoch(results):
    first, peer, second, _ = results["default_distributed_sampler"]
    assert first == peer
    assert first[0] != first[1]
    for own, other in zip(first, second, strict=True):
        assert sorted(i for batch in own + other for i in batch) == [*range(16)]


@pytest.mark.parametrize("name", ["a subclass", "a stream", "a weighted sampler"])
def test_the_order_is_one_devices(results, name):
    expected = results["eagers_order"][0][name][0]
    steps = zip(*(each[name][1] for each in results["eagers_order"]), strict=True)
    assert [i for step in steps for batch in step for i in batch] == expected


def test_long_epochs_are_one_devices_and_leave_their_generators_as_it_does(results):
    generator = torch.Generator().manual_seed(0)
    source = DataLoader(torch.arange(140_000), 5000, True, generator=generator)
    for epoch in range(2):
        steps = torch.stack([epochs[epoch].view(7, 5000) for epochs, _ in results["long_epoch"]], 1)
        assert torch.equal(steps.flatten(), torch.cat(list(source)))
    assert all(torch.equal(state, generator.get_state()) for _, state in results["long_epoch"])


@pytest.mark.parametrize(
    ("name", "evidence", "steps"),
    [
        ("constant", "its first batches are all the same", [2, 4]),
        ("shuffled apart", "tensor peers get other batches", [8, 16]),
        ("stream by ordinal", "tensor peers get other batches", [1, 2]),
        ("overlapping samplers", "with some in common", [2, 4]),
        ("all noise", "other values each time", [6, 12]),
    ],
)
def test_what_cannot_be_told_raises_and_can_be_chosen(results, name, evidence, steps):
    for found in results["refusals"]:
        error, counts = found[name]
        assert error.startswith("ValueError: loader cannot tell")
        assert evidence in error
        assert "pass already_split=False" in error
        assert counts == steps


def test_replicas_that_shuffle_all_the_data_apart_are_noticed(results):
    assert all("each in an order of its own" in x for x in results["shuffled_apart"])


@pytest.mark.parametrize(
    ("name", "evidence"),
    [
        ("a split dataset with noise", "other values each time"),
        ("a collator that splits", "its collate_fn gives the replicas different batches"),
        ("a whole stream with noise", "one part of its batches is the same on all"),
        ("repeats that are shuffled apart", "each in an order of its own"),
    ],
)
def test_data_that_only_looks_split_or_whole_is_not_guessed_at(results, name, evidence):
    assert all(evidence in errors[name] for errors in results["look_alikes"])


def test_a_generator_that_is_read_in_parts_loses_nothing(results):
    assert sorted(itertools.chain(*results["a_generator_in_parts"])) == [*range(72)]


def test_an_iterator_that_starts_over_does_so_after_a_break(results):
    assert all(first == again for first, again in results["an_iterator_that_is_left_early"])


def test_the_last_step_mixes_no_batches_of_a_sampler(results):
    for ranks in zip(*results["tasks_stay_apart"], strict=True):
        batches = [batch for _, own, _ in ranks for batch in own]
        assert sorted(itertools.chain(*batches)) == [*itertools.chain(*ranks[0][0])]
        assert all(len({index // 100 for index in batch}) == 1 for batch in batches)
        assert all(len(own) == length == 2 for _, own, length in ranks)


def test_a_last_batch_that_cannot_be_shared_raises_at_the_start(results):
    errors, kept = zip(*results["batches_that_cannot_be_cut"], strict=True)
    assert all("pass drop_last=True" in error for error in errors)
    assert kept == ([0, 2], [0, 2], [1, 3], [1, 3])


def test_sources_that_can_be_read_once_lose_nothing(results):
    for count, ranks in zip((60, 80), zip(*results["one_pass_sources"], strict=True), strict=True):
        assert sorted(i for own in ranks for x, _ in own for i in x) == [*range(count)]


def test_a_resumed_loader_repeats_the_unbroken_one_with_its_noise(results):
    for found in results["resumed"]:
        for case, (unbroken, resumed) in found.items():
            assert resumed == unbroken, case

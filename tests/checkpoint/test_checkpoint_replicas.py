"""A checkpoint gives back what each replica had, or it is refused."""

import re

import pytest
import torch
from checkpoint_support import assert_same
from common import Net, adam, assert_close, batches, eager

import instep
from program_support import run_program

each_writers = pytest.mark.parametrize("writers", ["all", "first"])


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas") / "2"
    folder.mkdir()
    return run_program("checkpoints.py", folder, replicas=2)


@pytest.fixture(scope="module")
def four(two):
    folder = two.folder.with_name("4")
    folder.mkdir()
    return run_program("checkpoints.py", folder, replicas=4)


class Meter:
    state_dict = dict

    def load_state_dict(self, state):
        self.total = state["total"]


def test_models_that_differ_are_refused_before_anything_is_written(two):
    for ordinal, (errors, is_untouched, loaded) in enumerate(two["folds"]):
        for error in errors:
            assert re.match(r'ValueError.*0 and 1 differ in up\.weight.*writers="each"', error)
        assert is_untouched
        assert_same(loaded, Net(seed=ordinal).state_dict())


def test_optimizer_state_that_differs_is_refused(two):
    for error in two["moments"]:
        assert re.match(r"ValueError.*differ in optimizer/state/0/momentum_buffer", error)


def test_two_replicas_cannot_each_write_one_file(two):
    errors, (winner, _) = zip(*two["one_file_for_two"], strict=True)
    assert errors[winner] == "no error"
    # The winner takes the lock, and only then writes its name there.
    holder = r"(process \d+|a process that has just begun)"
    assert re.match(f"OSError.*both is in use by {holder}.*path of its own", errors[1 - winner])


@each_writers
def test_each_replica_gets_its_own_in_the_same_layout(two, writers):
    assert [found[writers] for found in two["own_state"]] == [
        (1, 1, {"step": 5, "loss": 0.5, "rows": [0], "only_1": 1}),
        (2, 2, {"step": 5, "loss": 1.0, "rows": [0, 1], "only_2": 2}),
    ]


@each_writers
def test_another_layout_takes_no_replicas_state_unasked(two, writers):
    path, model, meter = two.folder / f"own-{writers}", Net(seed=1), Meter()
    model.register_buffer("seen", torch.zeros(1))
    with pytest.raises(ValueError, match=r"nothing was changed. model/seen differed.*as_replica=0"):
        instep.load(path, model=model)
    assert_same(model.up.weight, Net(seed=1).up.weight)
    with pytest.raises(ValueError, match="meter/total differed"):
        instep.load(path, meter=meter)

    extra = instep.load(path, alike=meter)
    assert (extra["step"], meter.total) == (5, 7)
    for read in lambda: extra["loss"], lambda: extra.get("loss"), lambda: {**extra}:
        with pytest.raises(ValueError, match=r"loss differed.*as_replica=0"):
            read()

    extra = instep.load(path, model=model, meter=meter, as_replica=1)
    assert (model.seen.item(), meter.total, extra["loss"].item()) == (2, 2, 1)
    with pytest.raises(ValueError, match="It has 2 replicas"):
        instep.load(path, as_replica=2)


def test_copies_of_bare_shards_are_refused(two):
    for errors, is_written in two["copies_of_bare_shards"]:
        assert all(re.match("ValueError.*copy of a shard.*full_state_dict", x) for x in errors)
        assert not is_written


def test_reshaped_copies_of_shards_come_back_only_beside_the_same_shards(two):
    for is_own, errors in two["flattened_shards"]:
        assert is_own
        assert all(error.startswith("ValueError: flat differed") for error in errors)


def test_random_streams_stay_as_far_apart_as_they_were(two, four):
    def resumed(name):
        return [found[name] for found in four["resumed_streams"]]

    def distinct(name):
        return [len(set(draws)) for draws in zip(*resumed(name), strict=True)]

    first, second = (found["apart"] for found in two["saved_streams"])
    assert resumed("2 x 2") == [first, first, second, second]
    assert resumed("4")[:2] == [first, second]
    assert distinct("4") == distinct("peers, seeded by rank") == [4, 4, 4]
    assert distinct("torch apart") == [4, 1, 1]
    assert resumed("peers, one seed") == [two["saved_streams"][0]["peers"]] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_torch_xlas_zero_optimizer_resumes_bit_for_bit(two, dtype):
    for found in two["zero_round_trip"]:
        assert_same(*found[dtype])


def test_torch_xlas_zero_optimizer_resumes_on_more_replicas(four):
    assert_close(four["zero_on_more_replicas"], [eager(batches(), adam)] * 4)


def test_torch_xlas_zero_optimizer_steps_from_the_weights_that_the_model_has(two):
    assert_close(two["zero_after_writes"], [[eager(batches(), adam)] * 2] * 2)


@pytest.mark.parametrize(
    ("case", "outcome"),
    [
        ("unbuildable", "ValueError: Unbuildable could not be tried.*`defaults`"),
        ("by an attribute", "ValueError: Normalized updates an element with regard"),
        ("by a group", "ValueError: Normalized updates an element with regard"),
        ("in a warm-up", "ValueError: Normalized updates an element with regard"),
        ("elementwise", "no error"),
    ],
)
def test_only_an_optimizer_shown_to_be_elementwise_steps_bare_shards(two, case, outcome):
    for found in two["optimizers_of_bare_shards"]:
        assert re.match(outcome, found[case])


def test_shards_take_any_optimizer_that_does_not_divide_them_again(two):
    for error, weights, expected in two["optimizers_of_shards"]:
        assert re.match("ValueError: The parameters are already shards.*sharding_groups", error)
        assert_close(weights, expected)

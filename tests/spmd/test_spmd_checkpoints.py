"""`instep.save`, torch_xla's planners and its `CheckpointManager` in SPMD mode."""

import pytest
from common import adam, assert_close, batches, eager

from program_support import run_program
from support import assert_same_bits

pytestmark = [pytest.mark.timeout(240), pytest.mark.cpu_only("it chooses its own devices")]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    found = run_program("spmd_checkpoints.py", tmp_path_factory.mktemp("spmd_checkpoints"))
    return lambda case: found[case][0]


def test_a_run_goes_on_to_and_from_every_layout(results):
    assert_close(results("chain"), eager(list(batches(3))[:10], adam))


@pytest.mark.parametrize("writers", ["all", "first", "each"])
def test_a_resumed_run_has_the_same_bits_with_dropout_and_keeps_its_marks(results, writers):
    found, (expected, marks), _ = results("resumed")
    assert_same_bits(found[writers][0], expected)
    assert found[writers][1] == marks


def test_a_file_of_weights_holds_whole_tensors(results):
    opened, expected = results("resumed")[2]
    assert_close(opened, expected, 0)


def test_the_planners_load_any_sharding_into_any_other_and_into_the_cpu(results):
    found, expected, _ = results("planned")
    assert len(found) == 8
    for (*tensors, note), has_kept_marks in found.values():
        assert_close(tuple(tensors), expected[:2], 0)
        assert (note, has_kept_marks) == (expected[2], True)


def test_a_part_is_written_once_and_padding_never(results):
    assert results("planned")[2] == {"up.weight": 3, "up.bias": 2, "down.weight": 3, "down.bias": 1}


@pytest.mark.parametrize("place", [0, 1], ids=["disk", "url"])
def test_a_save_in_the_background_holds_its_own_steps_state(results, place):
    answers, listed_meanwhile, listed, weights = results("managed")[place]
    assert (answers, listed_meanwhile, listed) == ([False, True, False], [], [2])
    assert_close(weights, eager(batches(), adam))


def test_the_oldest_save_goes_first_and_files_of_others_stay(results):
    found = results("kept")
    assert (found["oldest goes"], found["names"]) == ({5: 5, 20: 21}, ["20", "5"])
    assert found["notes"] == ["notes.txt"]


def test_a_failed_save_raises_and_costs_no_other(results):
    found = results("kept")
    assert found["errors"] == ["OSError: Disk full"] * 3
    assert (found["after failures"], found["after that"]) == ({5: 5, 20: 21}, {5: 5, 60: 60})


def test_a_kill_at_any_point_leaves_the_old_save_of_a_step_or_the_new(results):
    _, left, after_another, names = zip(*results("killed"), strict=True)
    values = [each[1] for each in left]
    assert values == sorted(values)
    assert set(values) == {1, 2}
    assert all(each == {1: 3} for each in after_another)
    assert all(each == ["1"] for each in names)


def test_a_sigterm_saves_the_one_step_that_is_reported(results):
    assert results("preempted") == ([(False, False), (True, True), (False, False)], {2: 2})


def test_bad_arguments_are_named(results):
    found = results("kept")
    assert "no complete save of step 40. Choose among [5, 60]" in found["unknown"]
    assert "save_interval must be 1 or more, not 0" in found["interval"]

"""What is meant to be equal on the replicas, through tests/programs/drift.py."""

import pytest
import torch
from common import assert_close
from drift import HABITS, train

from program_support import run_program


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_program("drift.py", tmp_path_factory.mktemp("drift"), replicas=2)


@pytest.mark.parametrize("name", HABITS)
def test_a_habit_gives_one_devices_weights_on_both_replicas(results, name):
    first, second = (each[name] for each in results["habits"])
    assert_close(first, train(HABITS[name]), tolerance=1e-5)
    assert_close(second, first, tolerance=0)


def test_a_parameter_beside_a_sharded_model_is_averaged(results):
    expected = train(HABITS["a temperature"])["last"]
    assert_close(results["temperature_beside_shards"], [expected] * 2, tolerance=1e-5)


def test_layers_that_are_initialized_again_stay_equal_and_dropout_differs(results):
    (before, first, dropped), (_, second, others_dropped) = results["initialized_again"]
    assert not any(torch.equal(before[name], first[name]) for name in before)
    assert_close(second, first, tolerance=0)
    assert not torch.equal(dropped, others_dropped)


def test_noise_in_gradients_is_drawn_once(results):
    (first, error), (second, _) = results["noise_in_gradients"]
    assert "both noise, which must be drawn once, and data" in error
    assert torch.equal(first, second)
    assert first.numel() == 4096
    assert first.std().item() == pytest.approx(100, rel=0.05)  # A mean of two would have 71.


def test_tensor_peers_that_are_seeded_apart_drop_the_same_units(results):
    (first, error), (second, _) = results["seeded_again"]
    assert torch.equal(first, second)
    assert 0 < first.count_nonzero() < first.numel()
    assert "Tensor peers were given different seeds" in error


def test_clipping_and_scaling_add_no_collective(results):
    assert results["costs"] == [[4, 4]] * 2


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("written", "after step 1, down.bias differs between replicas 0 and 1"),
        ("written later", "after step 8, down.bias differs"),
        ("separate", "parameter 0 (float32[]) of the SGD differs"),
        ("updated by hand", "after an epoch, up.bias differs"),
        ("frozen backbone", "no parallel model shares its optimizer"),
        ("mixed apart", "after step 1, the model's input 0 differs"),
        ("scheduled apart", "after an epoch, the learning rate differs"),
        ("torch_xla", "xm.broadcast_master_param(model)"),
        ("sum", "the buffer center differs"),
        ("variance", "the buffer center differs"),
        ("mean of variances", "the buffer center differs"),
        ("mean of products", "the buffer center differs"),
        ("used after its update", "the buffer center took a mean"),
        ("scaled by its norm", "the buffer center took a mean"),
        ("exported", "in instep.full_state_dict, down.bias differs"),
    ],
)
def test_other_drift_raises_on_every_replica_and_names_the_tensor(results, case, words):
    for errors in results["caught"]:
        assert errors[case].startswith("RuntimeError: The replicas have drifted apart")
        assert words in errors[case]


def test_what_is_each_replicas_own_stays_so(results):
    (shift, center, traffic), (others_shift, others_center, _) = results["free"]
    assert not torch.equal(shift, others_shift)
    assert not torch.equal(center, others_center)
    assert traffic == 0


def test_adopting_a_head_does_not_depend_on_what_else_is_alive(results):
    (first, _), (second, _) = results["a_head_that_one_replica_also_holds_elsewhere"]
    assert_close(second, first, tolerance=0)


def test_the_rounding_of_unlike_processors_is_mended_and_no_more(results):
    (first, error), (second, _) = results["unlike_processors"]
    assert_close(second, first, tolerance=0)
    assert "up.bias differs" in error

"""The pipeline, context and expert axes, against one eager device."""

import re

import pytest
import torch
from axis_layouts import CASES
from common import assert_close

from program_support import run_program

pytestmark = [pytest.mark.timeout(600), pytest.mark.cpu_only("it forks up to eight replicas")]

VARIANTS = [
    "interleaved", "more stages than rows", "changing shapes", "adapters", "adapted mixture",
    "frozen stage",
    "reentrant checkpoints", "odd length", "odd length, split", "manual attention",
    "uneven tokens", "uneven, recomputed",
]  # fmt: skip
REFUSALS = {
    "few blocks": "4 stages need as many blocks.*has 2. Use a smaller pipeline",
    "two stacks": "an encoder's and a decoder's. Give those replicas to",
    "no pipeline": "interleave is 2.*needs a Mesh.pipeline=P",
    "no experts": "has none of Transformers' mixtures.*shard=",
    "odd experts": "3 experts.*Use an expert size among 1, 3",
    "odd heads": "its 1 heads along both context and tensor.*one of 1",
    "no blocks": "no ModuleList or Sequential",
    "plain backward": "only through loss = instep.forward_backward",
    "cache": "Pass use_cache=False",
    "block": "belongs to one stage",
    "rows": r"the sizes \[3, 8\]",
    "count": "micro_batches must be a positive integer",
    "skip connection": 'Stage 1 of .* follows from words.weight.*plan={"words": "every_stage"}',
    "mask from a weight": "Stage 1 of .* follows from words.weight",
    "branch on a weight": "another stage of the pipeline has, so it cannot be read.*every_stage",
    "outside": "outside the pipelined model",
    "unknown labels": "Pass weight=",
    "own mean": "Pass weight=",
    "no labels": "Put labels in the batch",
    "hidden states": "Turn output_hidden_states off",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    found = run_program("axis_layouts.py", tmp_path_factory.mktemp("axes"))
    return lambda case: found[case][0]


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_a_layout_in_lockstep_gives_one_devices_numbers_and_settles(results, case):
    replicas, expected = results("layouts")[case]
    for found, compilations, fallbacks in replicas:
        assert_close(found, expected)
        assert (compilations, fallbacks) == (0, {})


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_one_devices_numbers(results, name):
    replicas, expected = results("variants")[name]
    for found, _, fallbacks in replicas:
        assert_close(found, expected)
        assert not fallbacks


@pytest.mark.parametrize("case", ["own_model", "evaluation", "lent_to_every_stage", "compiled"])
def test_every_layout_of_a_case_agrees_with_eager(results, case):
    everyones, expected = results(case)
    for found in everyones:
        assert_close(found, expected)


@pytest.mark.parametrize("case", ["checkpoints", "pretrained"])
def test_weights_from_files_go_on_as_on_one_device(results, case):
    assert_close(*results(case))


def test_expert_replicas_get_their_own_batches_and_stages_share_them(results):
    assert results("loaders") == [[0, 1, 4, 5], [2, 3, 6, 7]] * 2


def test_each_stage_and_micro_batch_draws_its_own_mask(results):
    (first, first_after), (last, last_after) = results("dropout")[0]
    assert len(set(first + last)) == 8
    assert first_after == last_after


def test_a_divided_sequence_draws_the_masks_of_the_whole(results):
    torch.testing.assert_close(*results("dropout")[1])


def test_a_checkpoint_around_a_block_draws_its_masks_again(results):
    torch.testing.assert_close(*results("recomputed_dropout"))


def test_weights_that_a_layer_computes_get_their_whole_gradient(results):
    found, expected, refusal = results("computed_weights")
    assert_close(found, expected)
    assert "have an adapter" in refusal


def test_a_model_that_is_dropped_is_freed(results):
    assert results("dropped") == [False] * 6


def test_memory_falls_with_the_size_of_each_axis(results):
    state, activations = results("memory")
    assert state["pipeline=4"] < 1.2 * state["data=1"] / 4
    assert state["expert=4"] < 1.2 * state["data=1"] / 4
    assert activations["context=4"] < 1.2 * activations["data=1"] / 4


@pytest.mark.parametrize("name", REFUSALS)
def test_what_cannot_work_is_refused_with_a_cure(results, name):
    assert re.search(REFUSALS[name], results("refusals")[name]), results("refusals")[name]

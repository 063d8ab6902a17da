"""Plans that come from the model, against one eager device: tests/programs/family_plans.py."""

import functools
import os
import re
from unittest import mock

import families
import pytest
import torch
from common import assert_close
from families import FAMILIES, STEPS, build, train

import instep
from program_support import run_program

# A block has two sums each way, the embedding one, the head and its loss three, and clipping one.
COLLECTIVES = 9


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with mock.patch.dict(os.environ, INSTEP_STRICT="1"):
        return run_program("family_plans.py", tmp_path_factory.mktemp("plans"))


def in_eager(model, family):
    return {"history": train(model, family), "weights": model.state_dict()}


@functools.cache
def expected_of(family):
    return in_eager(build(family), family)


def assert_matches(found, expected, may_fall_back=False):
    assert_close({name: found[name] for name in expected}, expected)
    assert may_fall_back or not found["falls back"]


@pytest.mark.parametrize("case", ["plain", "by_sequence"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_one_device(results, family, case):
    for found in results[case]:
        assert_matches(found[family], expected_of(family))
        assert found[family]["executions"] == STEPS


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_loads_into_the_same_layout_and_into_none(results, family):
    instep.load(results.folder / family, model=(model := build(family, seed=1)))
    found = [results["loaded"][1][family], model.state_dict()]
    assert_close(found, [results["plain"][0][family]["weights"]] * 2, tolerance=0)


def test_unequal_projections_load_at_another_tensor_size(results):
    assert_close(results["loaded_on_four"], [results["plain"][0]["phi3"]["weights"]] * 4, 0)


# GPT-OSS is here for its experts' biases and interleaved gate. It has no plan for its attention.
@pytest.mark.parametrize("family", [x for x in FAMILIES if x != "gpt_oss"])
def test_only_small_parameters_stay_whole(results, family):
    small = r"norm|gate\.weight|relative_attention_bias|(o_proj|fc2)\.bias|vit\.embed|classifier"
    assert [x for x in results["plain"][0][family]["whole"] if not re.search(small, x)] == []


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "phi3", "phi3, equal heads", "mixtral"])
def test_nothing_is_gathered_in_a_step(results, family):
    has_router = family == "mixtral"  # Its weights for the tokens have a gradient to sum.
    assert results["plain"][0][family]["collectives"] == COLLECTIVES + has_router


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "phi3", "qwen3_moe"])
def test_fewer_key_heads_than_replicas_are_copied(results, family):
    for found in results["on_four"]:
        assert_matches(found[family], expected_of(family))
        assert found[family]["whole"] == results["plain"][0][family]["whole"]


@pytest.mark.parametrize("family", ["gemma2", "phi3"])
def test_copies_cost_a_gather_and_a_sum_each_for_keys_and_values(results, family):
    assert results["on_four"][0][family]["collectives"] == COLLECTIVES + 4


def test_key_heads_that_share_no_factor_with_the_replicas_are_copied(results):
    expected = in_eager(families.with_three_key_heads(), "qwen2")
    assert_matches(results["three_key_heads"][1], expected)


@pytest.mark.parametrize("case", ["sharded", "from_meta"])
def test_with_sharded_state_and_checkpointing_or_from_the_meta_device(results, case):
    for family, found in results[case][-1].items():
        assert_matches(found, expected_of(family))


@pytest.mark.parametrize("kind", ["eager", "batched_mm"])
def test_the_other_forms_of_experts(results, kind):
    # The eager form's shapes depend on the data.
    assert_matches(results["forms_of_experts"][1][kind], expected_of("mixtral"), kind == "eager")


def test_adapters_follow_unequal_projections(results):
    assert_matches(results["adapters"][1], in_eager(families.with_adapters("phi3"), "phi3"))


def test_a_copy_generates_what_one_device_does(results):
    for family, found in results["generated_by_a_copy"][1].items():
        assert torch.equal(found, families.generate(build(family), family))


def test_what_cannot_be_split_stays_whole_with_a_warning(results):
    found = results["left_whole"][1]
    assert_matches(found, in_eager(families.with_what_cannot_be_split(), "mixtral"))
    (warning,) = found["warnings"]
    assert re.search(r"whole.*v_proj.*o_proj \(Doubling\).*MixtralExperts.*shard=", warning)
    layers = {name.split(".")[-2] for name in found["whole"] if "norm" not in name}
    assert layers == {"v_proj", "o_proj", "experts", "gate"}


def test_a_block_in_another_model_brings_its_plan(results):
    assert results["block_alone"] == [(24, 32)] * 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("heads", "self_attn has 3 heads.*among 1, 3"),
        ("features", "experts has 9 hidden features.*among 1, 3, 9"),
        ("experts", 'mlp is a Qwen2MLP, but the style "experts"'),
        ("proportions", "72 outputs, not those proportions"),
        ("local", "1 key/value heads"),
    ],
)
def test_mistakes_are_named(results, mistake, message):
    assert re.search(message, results["mistakes"][0][mistake])


def test_drawn_uses_of_unequal_projections_match_eager(results):
    expected = families.outcomes_of_drawn_uses(families.projection()[0])
    assert_close(results["drawn_uses"], [expected] * 2)

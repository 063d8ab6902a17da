"""Trainer, TRL and Accelerate in each layout, through tests/programs/trainers.py."""

import functools
import gc

import peft
import pytest
import safetensors.torch
import torch
import trainers
from common import adam, assert_close, batches, eager, weights_of

from program_support import run_program

pytestmark = pytest.mark.cpu_only("it forks its replicas")
each_run = pytest.mark.parametrize(
    ("script", "layout"), trainers.RUNS, ids=lambda x: getattr(x, "__name__", x)
)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_program("trainers.py", tmp_path_factory.mktemp("trainers"), replicas=1)


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    root = tmp_path_factory.mktemp("on_cpu")
    gc.freeze()  # Trainer collects often.
    yield functools.cache(lambda script: trainers.run(script, "cpu", root))
    gc.unfreeze()


def comparable(script, outcome):
    found = {name: x for name, x in outcome.items() if name not in ("is_sharded", "resumed")}
    if script in (trainers.sft, trainers.sft_of_a_mixture, trainers.dpo):
        # These depend on how samples fall into batches: padding, and means of the batches' ratios.
        found["logs"] = [
            {
                k: x
                for k, x in log.items()
                if k == "eval_loss" or not k.startswith(("eval", "total"))
            }
            for log in found["logs"]
        ]
    return found


@each_run
def test_a_script_trains_logs_and_predicts_as_on_one_cpu(results, on_cpu, script, layout):
    outcomes, chosen = results[f"{script.__name__}-{layout}"], trainers.LAYOUTS[layout]
    assert len(outcomes) == chosen.data * chosen.tensor
    for found in outcomes:
        assert found["is_sharded"] == (layout != "plain")
        assert_close(comparable(script, found), comparable(script, on_cpu(script)))


@each_run
def test_what_a_script_saves_opens_without_instep(results, on_cpu, script, layout):
    place, expected = results.folder / f"{script.__name__}-{layout}", on_cpu(script)["weights"]
    if script is trainers.lora:
        model = peft.PeftModel.from_pretrained(trainers.llama(), place / "model")
    else:
        build = {trainers.experts: trainers.mixtral, trainers.classifier: trainers.bert}
        build[trainers.sft_of_a_mixture] = trainers.mixtral
        model = type(build.get(script, trainers.llama)()).from_pretrained(place / "model")
    assert_close(weights_of(model), dict(expected))
    if script is trainers.accelerator:
        safetensors.torch.load_model(model := trainers.llama(), place / "bare/model.safetensors")
        assert_close(weights_of(model), dict(expected))


@pytest.mark.parametrize(
    "name",
    [
        f"{script.__name__}-{layout}"
        for script, layout in [*trainers.RUNS, (trainers.dropout_in_bf16, "tensor")]
        if script is not trainers.accelerator
    ],
)
def test_a_resumed_trainer_ends_with_the_bits_of_an_unbroken_one(results, name):
    for found in results[name]:
        assert_close(found["resumed"], found["weights"], tolerance=0)


def test_bf16_is_an_autocast_over_float32_weights(results):
    for found in results["dropout_in_bf16-tensor"]:
        logits = found["few"][0]
        assert logits.equal(logits.bfloat16().float())
        assert not any(x.equal(x.bfloat16().float()) for x in found["weights"].values())


def test_generation_answers_each_sample_once(results, on_cpu):
    assert_close(results["generate-plain"], [on_cpu(trainers.generate)] * 2, tolerance=0)


def test_a_step_gathers_its_count_of_tokens_and_reduces_once_however_it_accumulates(results):
    assert results["collectives_in_a_step"] == [(2, 2)] * 2


def test_a_plain_model_trains_beside_a_split_one(results):
    assert_close(results["plain_beside_split"], [[eager(batches(), adam)] * 2] * 4)


def test_fsdp_settings_choose_the_shards_the_precision_and_the_recomputation(results):
    # Whether it has shards, whether it gathers to evaluate, its dtype, and its forward passes.
    expected = [
        (True, True, torch.float32, 1),
        (False, False, torch.float32, 1),
        (True, False, torch.float32, 1),
        (True, True, torch.bfloat16, 1),
        (True, True, torch.float32, 2),
    ]
    assert results["fsdp_settings"] == [expected] * 2


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        ("loader_first", "among 1 replicas, but the accelerator has already counted 2"),
        ("two_meshes", "Parallelize them over the same mesh"),
        ("late_adapter", "Finish building and loading the model before parallelize"),
        ("unsharded", 'Pass shard="parameters" to instep.parallelize'),
        ("pipeline", "trains only through instep.forward_backward"),
        ("offload", "cpu_offload is not supported"),
        ("groups", "Remove them from xla_fsdp_settings"),
        ("spmd", "xla_fsdp_v2 needs SPMD mode. Set XLA_USE_SPMD=1"),
        ("completions", "Use a mesh with only a data axis"),
    ],
)
def test_what_cannot_work_is_refused(results, attempt, words):
    for found in results["refusals"]:
        assert words in found[attempt]

"""Transformers' Trainer and Accelerate, through tests/programs/hugging_face.py."""

import hugging_face
import pytest
import torch
import transformers
from common import BATCH, Net, adam, assert_close, batches, eager, loss_of, samples, sgd, weights_of

from program_support import run_program


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_program("hugging_face.py", tmp_path_factory.mktemp("hugging_face"), replicas=2)


def test_the_trainer_trains_evaluates_saves_and_resumes_as_on_one_cpu(results, tmp_path):
    on_cpu = hugging_face.trainer_for(tmp_path, BATCH, use_cpu=True)
    on_cpu.train()
    expected, loss = weights_of(on_cpu.model), on_cpu.evaluate()["eval_loss"]
    assert len(results["trainer"]) == 2
    for found in results["trainer"]:
        assert (found["device"], found["fused"]) == ("xla", True)
        assert_close(found["weights"], expected)
        assert_close(found["resumed"], expected)
        assert found["loss"] == pytest.approx(loss, abs=1e-4)
    saved = transformers.AutoModelForCausalLM.from_pretrained(results.folder / "model")
    assert_close(weights_of(saved), expected)


def test_accelerate_trains_resumes_and_gathers_as_on_one_cpu(results):
    model = Net()
    expected = eager(batches(2), adam, clip=0.2, model=model), model(samples()[:][0]).detach()
    assert_close(results["accelerator"], [expected] * 2)


def test_accelerate_normalizes_and_clamps_over_all_replicas(results):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), Net())
    optimizer = sgd(model.parameters())
    for index, batch in enumerate(batches()):
        (loss_of(model, batch) / 2).backward()
        if index % 2:
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad()
    assert_close(results["normed_and_clamped"], [model.state_dict()] * 2)

"""A shard behaves as the whole tensor, and no file takes it for that: tests/programs/shards.py."""

import pytest
import torch
from common import assert_close
from llama import llama, tokens, with_adapters
from shard_uses import CASES, Model, Run

from program_support import run_program


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    return run_program("shards.py", tmp_path_factory.mktemp("shards"), replicas=2)


@pytest.fixture(scope="module")
def on_four(tmp_path_factory):
    return run_program("shards.py", tmp_path_factory.mktemp("shards"), replicas=4)


@pytest.mark.parametrize("case", CASES)
def test_a_use_of_the_parameters_gets_eagers_result(request, case):
    layout, use = CASES[case]
    for found in request.getfixturevalue("on_four" if layout == "both" else "on_two")[case]:
        assert_same(found, Run(Model()).outcome(use))


def assert_same(found, expected):
    for x, y in zip(found, expected, strict=True):
        if isinstance(y, torch.Tensor):
            assert_close(x, y)
        else:
            assert x == y


def test_one_replica_is_refused_a_save_before_it_writes_and_may_print(on_two):
    (errors, kept, _), (_, _, printed) = on_two["refused_saves"]
    assert ["instep.full_state_dict(model)" in each for each in errors] == [True] * 3
    assert kept == "earlier"
    assert printed.startswith("Shard(shape=[7, 3], local=tensor(")


def test_torch_xla_and_trainer_save_whole_weights(on_two):
    assert_close(on_two["saved_by_torch_xla"][0], Model().state_dict(), tolerance=0)
    assert_close(on_two["saved_by_trainer"][0], llama().state_dict(), tolerance=0)


def test_checkpoints_go_both_ways_between_shards_and_dtensors(on_two):
    run = Run(Model())
    optimizer = torch.optim.AdamW(run.model.parameters(), lr=0.1, eps=1e-4)
    for _ in range(5):
        run.step(optimizer=optimizer)
    for weights in on_two["resumed"]:
        assert_close(weights, run.model.state_dict())


def test_adapters_are_merged(on_two):
    model = with_adapters().merge_and_unload().eval()
    for found in on_two["merged"]:
        assert_close(found, [(model.state_dict(), model(tokens(0)).logits)] * 2)


def test_unlike_writes_in_forward_raise(on_two):
    for error in on_two["written_apart"]:
        assert "after a forward pass, the parameter bias differs" in error


def test_function_transforms_are_refused(on_two):
    for errors in on_two["transformed"]:
        assert ["Use torch.autograd.grad" in each for each in errors] == [True] * 3


def test_a_model_runs_on_the_cpu_and_comes_back(on_two):
    run = Run(Model())
    run.step()
    expected = run.model(torch.arange(3)).detach(), run.step()
    assert_close(on_two["moved_to_the_cpu"], [[expected] * 3] * 2)


def test_zero_1_evaluates_on_one_replica_though_forward_writes(on_two):
    run = Run(Model(), rank=1, ranks=2)
    run.block.up.weight.data.clamp_(-0.1, 0.1)
    assert_close(on_two["evaluated_alone"], [[], [run.loss().item()] * 2])

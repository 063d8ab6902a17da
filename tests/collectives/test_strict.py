"""Replicas in lockstep, as on an accelerator: what differs is made safe, or raises."""

import dataclasses
import functools
import os
import random
import re
from unittest import mock

import collective_programs as programs
import pytest
import torch

import instep
from support import INSTEP, Job, counting, launch_by, write_script

REPLICAS = 4
STEPS = 7
LINE = r"\S*test_strict.py:\d+"
TILINGS = [[[0, 1, 2, 3]], [[0, 1], [2, 3]], [[0, 2], [1, 3]], [[3, 1], [2, 0]], [[2, 0, 3, 1]]]
STRICT_WAYS = ("threads", "shared memory")


def launch_strictly(way, fn, *args, replicas=REPLICAS):
    with mock.patch.dict(os.environ, INSTEP_STRICT="1"):
        return launch_by(way, fn, *args, replicas=replicas)


def tiled_program():
    """All groups make the same calls on other numbers. Some replicas read in between."""
    draw, chains = random.Random(0), []
    for groups in TILINGS * 3:
        chain = programs.draw_chain(draw, groups[0])
        for shift, group in enumerate(groups):
            inputs = chain.inputs[shift:] + chain.inputs[:shift]
            chains.append(dataclasses.replace(chain, group=group, inputs=inputs))
    return chains


def new_model():
    generator = torch.Generator().manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator) / 3
    return model


BATCHES = torch.randn(STEPS, REPLICAS, 3, 6, generator=torch.Generator().manual_seed(1))


def train(model, batches, aside=lambda loss: None, wrap=lambda step: step):
    """`aside` is what a replica does in the middle of each step."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    @wrap
    def step(batch):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        aside(loss.detach())
        loss.backward()
        optimizer.step()

    for batch in batches:
        step(batch)
    return [parameter.detach().cpu() for parameter in model.parameters()]


def train_replica(**options):
    model = instep.parallelize(new_model(), instep.Mesh(data=REPLICAS))
    batches = [batch[instep.ordinal()].to(instep.device()) for batch in BATCHES]
    instep.sync(wait=True)
    with counting() as grown:
        weights = train(model, batches, **options)
    return weights, grown["executions"]


def log_on_one(loss):
    mean = instep.all_reduce(loss, "mean")
    if instep.ordinal() == 0:
        return mean.item()


def every_scenario():
    kept = []

    def measure_on_one(loss):
        if instep.ordinal() == 1:
            kept.append(loss.sqrt())

    return {
        "random": programs.run(tiled_program(), instep.device()),
        "alike": train_replica(),
        "as a step function": train_replica(wrap=instep.step),
        "logging": train_replica(aside=log_on_one),
        "measuring": train_replica(aside=measure_on_one),
        "measured": [x.cpu() for x in kept],
    }


@functools.cache
def outcomes_of(way):
    return launch_strictly(way, every_scenario)


@pytest.fixture(params=STRICT_WAYS)
def outcomes(request):
    return outcomes_of(request.param)


def test_random_programs_match_one_process(outcomes):
    expected = programs.expect(tiled_program(), REPLICAS)
    torch.testing.assert_close([each["random"] for each in outcomes], expected)


@pytest.mark.parametrize("scenario", ["alike", "as a step function", "logging", "measuring"])
def test_training_gives_one_devices_weights(outcomes, scenario):
    expected = train(new_model(), BATCHES.flatten(1, 2))
    for each in outcomes:
        torch.testing.assert_close(each[scenario][0], expected)
        torch.testing.assert_close(each[scenario][0], outcomes[0][scenario][0], rtol=0, atol=0)


def test_only_steps_that_differ_are_cut(outcomes):
    for each in outcomes:
        assert each["alike"][1] == STEPS
        assert each["measuring"][1] > 2 * STEPS


def test_what_one_replica_computes_alone_is_kept(outcomes):
    first = new_model()(BATCHES[0, 1]).square().mean().sqrt().detach()
    assert len(outcomes[1]["measured"]) == STEPS
    torch.testing.assert_close(outcomes[1]["measured"][0], first)


def ones(*shape):
    return torch.ones(shape or (4,), device=instep.device())


def test_a_lasting_difference_is_told_with_its_line():
    def work():
        for _ in range(STEPS):
            x = ones() + 1
            x = x.exp() if instep.ordinal() else x
            instep.all_reduce(x).cpu()

    with pytest.warns(UserWarning, match="keep running different programs") as caught:
        launch_strictly("threads", work, replicas=2)
    (warning,) = caught
    assert re.search(rf"replica 0 runs all_reduce\(.*\) at {LINE}, where", str(warning.message))
    assert re.search(rf"replica 1 runs aten::exp \(f32\[4\]\) at {LINE}", str(warning.message))


def test_the_command_reports_the_steps_that_it_cut(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch, instep
        model = instep.parallelize(torch.nn.Linear(4, 4), instep.Mesh(data=2), shard="optimizer")
        x = torch.ones(4, device=instep.device())
        x = x.exp() if instep.ordinal() else x
        instep.all_reduce(x).cpu()
        """,
    )
    report = Job(*INSTEP, "run", "--strict", "--report", "--replicas", 2, script).succeed().stderr
    (cut,) = re.findall("steps cut: .*", report)
    assert re.search(r"1, as .*script.py:5, where replica 1 runs aten::exp .*script.py:4$", cut)


def test_a_bad_index_raises_from_a_step_in_pieces():
    def work():
        total = instep.all_reduce(ones())
        if instep.ordinal() == 0:
            return total.tolist()
        with pytest.raises(IndexError, match=rf"at {LINE}: index 8"):
            total[(4 * total).long()].cpu()
        return total.tolist()

    assert launch_strictly("threads", work, replicas=2) == [[2.0] * 4] * 2


# What the last pair of replicas does while the first sums within itself.
DISAGREEMENTS = {
    "shape": (lambda pair: instep.all_reduce(ones(5), group=pair), r"all_reduce\(float32\[5\]"),
    "kind": (lambda pair: instep.all_gather(ones(), group=pair), r"all_gather\(float32\[4\]"),
    "groups": (lambda pair: instep.all_reduce(ones()), r"groups like \[0, 1, 2, 3\]"),
    "absence": (lambda pair: ones(), "Replica [23] finished"),
}


@pytest.mark.parametrize("fault", DISAGREEMENTS)
def test_groups_that_make_different_calls_raise(fault):
    other_call, shown = DISAGREEMENTS[fault]

    def work():
        pair = instep.Mesh(data=2, tensor=2)["tensor"]
        if instep.ordinal() >= 2:
            return other_call(pair).cpu()
        return instep.all_reduce(ones(), group=pair).cpu()

    with pytest.raises(instep.ReplicaError) as caught:
        launch_strictly("threads", work)
    assert re.search(
        rf"all_reduce\(float32\[4\], groups like \[0, 1\].* at {LINE}", str(caught.value)
    )
    assert re.search(shown, str(caught.value))
    assert "pass CPU tensors" in str(caught.value)


def test_a_group_that_does_not_tile_the_job_meets_alone():
    def work():
        own, got = ones() * instep.ordinal(), []
        with counting() as grown:
            if instep.ordinal() != 1:
                got.append(instep.all_gather(own[:1] + 1, group=[2, 0]).tolist())
            got.append(instep.all_reduce(own).tolist())
        return got, grown["fallbacks"]

    assert launch_strictly("threads", work, replicas=3)[0] == ([[3, 1], [3] * 4], {})


def test_a_wrong_switch_is_refused(monkeypatch):
    monkeypatch.setenv("INSTEP_STRICT", "yes")
    with pytest.raises((ValueError, instep.ReplicaError), match="Set it to 1 or 0"):
        launch_by("threads", ones, replicas=2)

"""An error leaves the model as it was, or else raises wherever the model is used."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from common import Net, adam, assert_close, batches, eager, error_of, loss_of, sgd, weights_of
from torch import nn

import instep
from support import INSTEP, Job, counting, launch_by, write_script


def with_bad_label(steps):
    steps = list(steps)
    steps[1][1][2] = 3
    return steps


@pytest.mark.parametrize("decorate", [lambda function: function, instep.step])
def test_a_batch_with_a_bad_label_can_be_skipped(decorate):
    model = Net().to("xla")
    optimizer, skipped = adam(model.parameters()), []

    @decorate
    def train(batch):
        loss_of(model, [part.to("xla") for part in batch]).backward()
        optimizer.step()
        optimizer.zero_grad()

    for index, batch in enumerate(with_bad_label(batches())):
        try:
            train(batch)
        except IndexError:
            skipped.append(index)
    assert skipped == [1]
    assert_close(weights_of(model), eager((x for i, x in enumerate(batches()) if i != 1), adam))


# Each takes a matrix of 4 by 4, and indices for which 4 is out of range.
LOOKUPS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding with max_norm": lambda x, i: F.embedding(i, x, max_norm=1.0),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "indexing": lambda x, i: x[:, i],
    "indexing by int32": lambda x, i: x[i.int()],
    "assignment": lambda x, i: x.index_put_((i,), x.new_ones(())),
    "index_select": lambda x, i: x.index_select(1, i),
    "one index": lambda x, i: x[0].gather(0, i[2]),
    "gather": lambda x, i: x.gather(1, i.expand(4, 4)),
    "scatter": lambda x, i: x.scatter_(1, i[:, None], 1.0),
    "index_add": lambda x, i: x.index_add_(0, i, x.detach() * 1),
    "index_fill": lambda x, i: x.index_fill_(0, i, 1.0),
    "take": lambda x, i: x[0].take(i),
    "labels": lambda x, i: F.nll_loss(x, i),
    "labels that are shifted": lambda x, i: F.nll_loss(x, F.pad(i, (0, 1), value=-100)[1:]),
    "labels of pixels": lambda x, i: F.nll_loss(x.view(1, 4, 2, 2), i.view(1, 2, 2)),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x, i),
    "many indices": lambda x, i: F.embedding(i.cpu().repeat(1 << 16).to("xla")[3:], x),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_from_the_host_raises_at_its_line(name):
    x = torch.ones(4, 4).to("xla")
    LOOKUPS[name](x.clone(), torch.tensor([0, 1, 3, 2]).to("xla"))
    with pytest.raises(IndexError, match=r"test_errors\.py:\d+: index 4 is"):
        LOOKUPS[name](x, torch.tensor([0, 1, 4, 2]).to("xla"))
    instep.sync(wait=True)
    assert x.tolist() == [[1] * 4] * 4


def computed(indices):
    return (indices.to("xla").float() * 1).long()


@pytest.mark.usefixtures("either_way")
def test_weights_that_a_computed_index_reached_raise_until_they_are_loaded():
    table = nn.Embedding(4, 2).to("xla")
    optimizer, saved = sgd(table.parameters()), weights_of(table)
    earlier = torch.ones(2).to("xla") * 2
    table(computed(torch.tensor([1, 4]))).sum().backward()  # The gradient needs no result of it.
    with pytest.raises(IndexError, match=r"test_errors\.py:\d+: index 4 .* load a checkpoint"):
        optimizer.step(), instep.sync(wait=True)
    for use in table.weight.cpu, lambda: table.weight + 1:
        with pytest.raises(IndexError, match="index 4"):
            use()
    assert earlier.tolist() == [2, 2]
    table.load_state_dict(saved)
    assert_close(weights_of(table), saved, tolerance=0)


def train_on_a_computed_label(shard):
    model = instep.parallelize(Net(), instep.Mesh(data=2), shard=shard)
    optimizer = sgd(model.parameters())
    x, labels = next(batches())
    labels[0] += 3 * instep.ordinal()

    def train():
        loss_of(model, (x.to("xla"), computed(labels))).backward()
        optimizer.step()
        instep.sync(wait=True)

    before = weights_of(model)
    first_error = error_of(train)
    for name, parameter in model.named_parameters():
        error = error_of(parameter.cpu)
        assert error != "no error" or torch.equal(parameter.cpu(), before[name]), name
    return first_error


@pytest.mark.parametrize(
    ("way", "strict", "shard"),
    [
        ("shared memory", "0", None),
        ("shared memory", "0", "parameters"),
        ("shared memory", "1", None),
        ("threads", "0", "optimizer"),
        ("threads", "1", "parameters"),
    ],
)
def test_a_computed_label_spoils_no_replicas_weights_in_silence(way, strict, shard):
    with mock.patch.dict(os.environ, INSTEP_STRICT=strict):
        first, second = launch_by(way, train_on_a_computed_label, shard, replicas=2)
    assert "A step failed on replica 1" in first
    assert all("is not a label among 3 classes" in error for error in (first, second))


def train_past_a_batch_that_does_not_fit(make_optimizer, shard, at):
    """Returns the weights, which must be those of a run without that batch."""
    size = instep.world_size()
    model = instep.parallelize(Net(), instep.Mesh(data=size), shard=shard)
    optimizer, copies = make_optimizer(model.parameters()), []
    for index, batch in enumerate(batches()):
        own = [part.chunk(size)[instep.ordinal()].to("xla") for part in batch]
        if index == at:
            copies.append(copy.deepcopy(model.state_dict()))  # So that nothing is donated.
        for _ in range(2 * (index == at)):
            huge = own[0][:1].expand(1 << 36, 4) + torch.rand(1 << 36, 1, device="xla")
            model(huge).logsumexp(0).sum().backward()
            with pytest.raises(torch.OutOfMemoryError, match="the weights are as they were"):
                optimizer.step()
            optimizer.zero_grad()
            copies.clear()
        loss_of(model, own).backward()
        optimizer.step()
        optimizer.zero_grad()
    return instep.full_state_dict(model)


@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize("optimizer", [sgd, adam, lambda x: torch.optim.AdamW(x, fused=True)])
def test_a_smaller_batch_can_follow_a_step_that_does_not_fit(optimizer, at):
    weights = train_past_a_batch_that_does_not_fit(optimizer, None, at)
    assert_close(weights, eager(batches(), optimizer), tolerance=1e-6)


def test_replicas_that_all_refuse_a_step_go_on_together():
    def work():
        shards = None, "optimizer", "parameters"
        return [train_past_a_batch_that_does_not_fit(adam, shard, 1) for shard in shards]

    expected = eager(batches(), adam)
    assert_close(launch_by("shared memory", work, replicas=2), [[expected] * 3] * 2, 1e-6)


def test_weights_that_were_drawn_on_the_device_outlive_a_first_step_that_does_not_fit():
    model = nn.Linear(4, 4, device="xla")
    optimizer = sgd(model.parameters())
    model(torch.rand(1 << 36, 4, device="xla")).logsumexp(0).sum().backward()
    with counting() as counts, pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    assert counts["executions"] == 1
    assert 0 < model.weight.abs().max().item() <= 0.5


def test_settings_and_statuses_as_people_write_them(tmp_path):
    source = """
        import sys, torch, instep
        print(instep.all_reduce(torch.ones((), device="xla")).item(), flush=True)
        instep.barrier()
        sys.exit(True)
    """
    environment = {"INSTEP_TIMEOUT": "inf", "INSTEP_CACHE": "~/c", "HOME": str(tmp_path / "home")}
    environment["INSTEP_COMPILE"] = "always"
    command = *INSTEP, "run", "--replicas", 2, write_script(tmp_path, source)
    job = Job(*command, env=environment, cwd=tmp_path).finish()
    assert (job.status, job.stdout.count("2.0")) == (1, 2)
    assert job.stderr.endswith("exited with status 1.\n")
    assert list((tmp_path / "home" / "c").iterdir())
    assert not (tmp_path / "~").exists()

"""What a checkpoint keeps, and who must save and load it."""

import collections
import pathlib
import random

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoint_support import SPLIT, Net, Run, assert_same, names_in, on_device, on_threads

import instep
from support import ROOT


def test_extras_come_back_as_they_were(tmp_path):
    plain = {
        "numbers": [1, 2**80, 0.1, float("inf"), True, None],
        "nested": {1: ("é\ud800", b"\0\xff"), (2, 3): {4}, "tensor": "no tag"},
        "milestones": collections.Counter({3: 2}),
        "folder": pathlib.Path("a/b"),
        "precision": torch.bfloat16,
    }
    tensors = [torch.tensor(3), torch.zeros(0, 2), torch.arange(6.0).view(2, 3).t().bfloat16()]
    moved = torch.ones(2, device=instep.device())
    arrays = np.arange(4)[::-1], np.float32(0.5)
    instep.save(tmp_path, **plain, tensors=tensors, moved=moved, arrays=arrays, nan=float("nan"))
    extra = instep.load(tmp_path)
    assert repr({name: extra[name] for name in plain}) == repr(plain)
    torch.testing.assert_close([extra["tensors"], extra["moved"]], [tensors, moved])
    assert repr(extra["arrays"]) == repr(arrays)
    assert np.isnan(extra["nan"])


def test_every_generator_goes_on_from_the_save(tmp_path):
    def draw():
        return (
            torch.rand(()).item(),
            torch.rand((), device="xla").item(),
            random.random(),
            np.random.rand(),
        )

    draw()
    instep.save(tmp_path)
    expected = draw()
    instep.load(tmp_path)
    assert draw() == expected


def test_a_cosine_schedule_resumes_into_a_new_optimizer(tmp_path):
    def build(lr):
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    def rates(optimizer, schedule, model):
        for _ in range(4):
            optimizer.step()
            schedule.step()
            yield optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["initial_lr"]

    unbroken, resumed = build(0.1), build(7.0)
    list(rates(**unbroken))
    instep.save(tmp_path, **unbroken)
    instep.load(tmp_path, **resumed)
    assert list(rates(**resumed)) == list(rates(**unbroken))


def test_optimizer_state_follows_names_and_not_order(tmp_path):
    run, model = Run(), Net()
    run.step()
    instep.save(tmp_path, model=run.model, optimizer=run.optimizer)
    optimizer = torch.optim.AdamW(list(model.parameters())[::-1])
    instep.load(tmp_path, model=model, optimizer=optimizer)
    for new, old in zip(model.parameters(), run.model.parameters(), strict=True):
        assert_same(optimizer.state[new], run.optimizer.state[old])


def test_a_checkpoint_of_the_first_format_still_opens():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    extra = instep.load(
        ROOT / "tests" / "fixtures" / "checkpoint-v1", model=model, optimizer=optimizer
    )
    assert extra == {"step": 7, "best": (float("inf"), "none")}
    assert model.weight.tolist() == [[0, 1], [2, 3]]
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[1, 1], [1, 1]]
    assert optimizer.param_groups[0]["momentum"] == 0.9


def test_a_checkpoint_of_the_second_format_still_opens():
    for replica in 0, 1:
        model = torch.nn.Linear(2, 2)
        model.register_buffer("seen", torch.zeros(1))
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
        path = ROOT / "tests" / "fixtures" / "checkpoint-v2"
        extra = instep.load(path, model=model, optimizer=optimizer, as_replica=replica)
        assert extra == {"step": 7, "loss": replica / 2}
        assert model.weight.tolist() == [[0, 1], [2, 3]]
        assert model.seen.tolist() == [replica + 1]
        assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[1, 1], [1, 1]]


class Wrapper:
    def __init__(self, inner):
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict


@pytest.mark.parametrize("layout", [(2, 1, "parameters"), (1, 2, None)], ids=str)
def test_copies_of_shards_are_saved_whole(tmp_path, layout):
    def save():
        run = Run(layout)
        run.step()
        model, average = run.model, torch.nn.Module()
        average.register_buffer("up", model.up.weight.detach().clone())
        whole = instep.full_state_dict(model)
        for writers in "all", "first":
            path, loaded = tmp_path / writers, torch.nn.Module()
            loaded.register_buffer("up", torch.zeros(12, 6))
            wrapped, states = Wrapper(run.optimizer), []
            instep.save(
                path, best=model.state_dict(), average=average, optimizer=wrapped, writers=writers
            )
            wrapped.load_state_dict = states.append
            found = instep.load(path, average=loaded, optimizer=wrapped)
            assert_same(found["best"], whole)
            assert_same(loaded.up, whole["up.weight"])
            moment = run.optimizer.state[model.up.weight]["exp_avg"]
            assert_same(states[0]["state"][1]["exp_avg"], moment.cpu())

    on_threads(2, save)


def test_replicas_agree_on_what_there_is_to_load(tmp_path):
    def load():
        ordinal, model = instep.ordinal(), Net()
        file = tmp_path / str(ordinal)
        with pytest.raises(FileNotFoundError):
            instep.load(file)
        for holder in 0, 1:
            if ordinal == holder:
                instep.save(f"{file}-{holder}", model=Net(seed=1), writers="each")
            with pytest.raises(ValueError, match=f"Replica {1 - holder} has no such file"):
                instep.load(f"{file}-{holder}", model=model)
        instep.save(file, model=Net(seed=1), own=ordinal, writers="each")
        assert instep.load(file) == {"own": ordinal}
        if ordinal == 1:
            file.write_bytes(b"")
        with pytest.raises(ValueError, match="1 is damaged"):
            instep.load(file, model=model)
        assert_same(model.state_dict(), Net().state_dict())

    on_threads(2, load)


def test_one_replica_loads_only_if_it_says_that_it_is_alone(tmp_path):
    instep.save(tmp_path / "folder", step=1)
    instep.save(tmp_path / "file", step=1, writers="first")

    def load(name, alone):
        return instep.ordinal() == 1 and instep.load(tmp_path / name, alone=alone)

    for name in "folder", "file":
        assert on_threads(2, load, name, True) == [False, {"step": 1}]
    with pytest.raises(instep.ReplicaError, match="alone=True"):
        on_threads(2, load, "file", False)


def test_one_file_keeps_every_replicas_random_state(tmp_path):
    def draw_twice():
        torch.xla.manual_seed(5 + instep.ordinal())
        instep.save(tmp_path / "file", writers="first")
        expected = torch.rand((), device="xla").item()
        instep.load(tmp_path / "file")
        assert torch.rand((), device="xla").item() == expected
        return expected

    assert len(set(on_threads(2, draw_twice))) == 2


@pytest.mark.parametrize("then", ["ends", "trains", "waits", "loads"])
def test_a_save_by_one_replica_names_the_call(tmp_path, then):
    def save_if_better():
        if instep.ordinal() == 1:
            instep.save(tmp_path, model=Net())
        elif then == "trains":
            instep.all_reduce(torch.ones(2, device=instep.device())).cpu()
        elif then == "waits":
            instep.barrier()
        elif then == "loads":
            instep.load(tmp_path)

    with pytest.raises(instep.ReplicaError, match=r"(Every replica must call|called) instep\.save"):
        on_threads(2, save_if_better)


def test_replicas_that_save_different_models_are_refused(tmp_path):
    with pytest.raises(instep.ReplicaError, match=r"replicas 0 and 1 differ in down\.weight"):
        on_threads(2, lambda: instep.save(tmp_path, model=Net(hidden=4 + instep.ordinal())))


def test_one_file_from_the_first_replica_is_plain_safetensors(tmp_path):
    file = tmp_path / "new" / "model.safetensors"
    on_threads(4, lambda: instep.save(file, model=Run(SPLIT, seed=3).model, writers="first").wait())
    model = Net()
    safetensors.torch.load_model(model, file)
    assert_same(model.state_dict(), Net(seed=3).state_dict())
    (tmp_path / "usual").touch()
    assert file.stat().st_mode == (tmp_path / "usual").stat().st_mode
    assert names_in(file.parent) == [file.name]


def test_each_replica_saves_and_loads_on_its_own(tmp_path):
    def save_and_load():
        ordinal = instep.ordinal()
        saved, loaded = Run((1, 2, None), seed=5).model, Run((1, 2, None)).model
        for _ in range(1 + ordinal):
            instep.save(tmp_path / str(ordinal), model=saved, own=ordinal, writers="each")
            extra = instep.load(tmp_path / str(ordinal), model=loaded, alone=True)
            assert extra == {"own": ordinal}
        assert_same(loaded.state_dict(), saved.state_dict())

    on_threads(2, save_and_load)
    with pytest.raises(ValueError, match=r"lacks part of up\.weight"):
        instep.load(tmp_path / "0", model=Net())


def test_torch_save_of_a_device_state_loads_on_another_replica(tmp_path):
    torch.save(on_device(seed=4).state_dict(), tmp_path / "state.pt")

    def load():
        state = torch.load(tmp_path / "state.pt")
        assert state["up.weight"].device == instep.device()
        return state

    assert_same(instep.launch(load, replicas=2)[1], Net(seed=4).state_dict())


def test_a_second_run_in_one_process_spares_the_first_ones_checkpoint(tmp_path):
    def train():
        model = torch.nn.Linear(2, 2)
        for _ in range(2):
            instep.save(tmp_path, model=model)

    train()
    instep.load(tmp_path, model=torch.nn.Linear(2, 2))  # To evaluate it.
    train()
    assert sorted(path.name for path in tmp_path.glob("save-*")) == ["save-000002", "save-000004"]

"""`@instep.step` replays what it can, and never gives what the function would not have."""

import copy
import itertools
import pickle
import random
import site
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import instep
from support import counting, launch_by


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 1, bias=False))


def batches(count, rows=3):
    return torch.randn(count, rows, 4, generator=torch.Generator().manual_seed(1))


def plain(function):
    return function


def check(program, replays, peer="cpu", **tolerance):
    """`program(device, decorate)` must give what it gives undecorated, replaying that often."""
    with counting() as counts, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not replayed")
        actual = program("xla", instep.step)
    torch.testing.assert_close(actual, program(peer, plain), check_device=False, **tolerance)
    assert counts["replays"] >= replays
    assert counts["fallbacks"] == {}


OPTIMIZERS = {
    "AdamW": lambda p: optim.AdamW(p, 0.1),
    "SGD": lambda p: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1, foreach=True),
    "RMSprop": lambda p: optim.RMSprop(p, 0.01),
    "NAdam": lambda p: optim.NAdam(p, 0.1),
    "Adagrad": lambda p: optim.Adagrad(p, 0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_and_its_schedule_stay_right(name):
    def program(device, decorate):
        model = mlp().to(device)
        optimizer = OPTIMIZERS[name](model.parameters())
        schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step: step % 5 / 4)

        @decorate
        def train(x):
            loss = model(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            return {"loss": loss}

        losses = []
        for x in batches(10):
            losses.append(train(x)["loss"].item())
            schedule.step()
        assert isinstance(optimizer.param_groups[0]["lr"], float)
        counts = [float(state.get("step", 0)) for state in optimizer.state.values()]
        return losses, counts, list(model.parameters())

    check(program, replays=6, rtol=1e-4, atol=1e-5)


def test_a_replay_records_nothing_and_is_one_program():
    model, calls = mlp().to("xla"), itertools.count()
    optimizer, note = optim.AdamW(model.parameters(), 0.1), calls.__next__

    @instep.step
    def train(x):
        note()
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for x in batches(4):
        train(x)
    with counting() as counts:
        for x in batches(3):
            train(x)
    assert next(calls) <= 4
    assert (counts["recorded_ops"], counts["executions"], counts["compilations"]) == (0, 3, 0)
    assert counts["donated_bytes"] >= 3 * 3 * 80


def test_dropout_draws_what_the_plain_function_draws():
    def program(device, decorate):
        weight = torch.ones(50, device=device, requires_grad=True)
        generator = torch.Generator(device).manual_seed(1)

        @decorate
        def noisy():
            checkpoint(F.dropout, weight * 2, use_reentrant=False).square().sum().backward()
            return torch.rand(3, device=device, generator=generator)

        results = []
        for step in range(8):
            if step in (0, 6):
                torch.manual_seed(step)
            weight.grad = None
            results += noisy(), weight.grad, torch.rand(2, device=device)
        assert results[-2].tolist() != results[-5].tolist()
        return results

    check(program, replays=5, peer="xla", rtol=0, atol=0)


def test_what_changes_between_calls_is_never_stale():
    def program(device, decorate):
        model, options = mlp().to(device), types.SimpleNamespace(scale=1.0, epoch=0)
        model.append(nn.Dropout(0.0))
        on_cpu, offset = torch.tensor(1.0), 0.0

        @decorate
        @torch.no_grad()
        def evaluate(x, power=1):
            return (model(x) * options.scale * on_cpu + offset) ** power

        def set_offset():
            nonlocal offset
            offset = 3.0

        changes = [
            lambda: model[0].weight.data.mul_(2),
            lambda: setattr(model[0].weight, "data", model[0].weight.data + 1),
            lambda: setattr(model[2], "weight", nn.Parameter(model[2].weight * 2)),
            lambda: setattr(options, "scale", 2.0),
            lambda: setattr(model[3], "p", 1.0),
            model.eval,
            lambda: on_cpu.add_(1),
            set_offset,
            lambda: model.register_forward_hook(lambda _module, _args, y: -y),
        ]
        results = []
        for change in model.train, *changes:
            change()
            for x in batches(3):
                options.epoch += 1
                results.append(evaluate(x.to(device)))
        return [*results, evaluate(x.to(device), power=2), evaluate(x[:2].to(device))]

    check(program, replays=10)


def test_copies_and_gradients_outlive_a_replay():
    def program(device, decorate):
        model, data = mlp().to(device), batches(1, 40)[0].to(device)
        optimizer = optim.SGD(model.parameters(), 0.1)

        @decorate
        def accumulate(x):
            model(x).mean().backward()
            x.mul_(2)

        @decorate
        def update():
            optimizer.step()
            optimizer.zero_grad()

        kept = []
        for step in range(20):
            accumulate(data[2 * step : 2 * step + 2])
            if step > 12:
                kept += model[0].weight.detach().clone(), model[0].weight.grad.clone()
            if step % 2:
                update()
        return kept, data

    check(program, replays=15)


def test_arguments_that_alias_are_recorded_anew():
    def program(device, decorate):
        state = torch.ones(3, device=device)
        add = decorate(lambda a, b: a.add_(1) + b + state)
        fresh = [torch.ones(3, device=device) for _ in range(9)]
        results = [add(fresh[i], fresh[i + 1]) for i in range(0, 8, 2)]
        return [*results, add(fresh[8], fresh[8]), add(state, fresh[0]), add(*fresh[:2]), *fresh]

    check(program, replays=2)


def test_a_method_replays_for_each_instance_and_can_be_copied():
    def program(device, decorate):
        class Trainer(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("total", torch.zeros(3, 4, device=device))
                self.steps = 0

            @decorate
            def add(self, x):
                self.total += x.to(device)

        trainers = [Trainer()]
        for step, x in enumerate(batches(8)):
            if step == 4:
                trainers.append(copy.deepcopy(trainers[0]))
            for i, trainer in enumerate(trainers):
                trainer.add(x + i)
                trainer.steps += 1
        return [trainer.total for trainer in trainers]

    check(program, replays=8)


def test_loading_a_state_dict_is_seen():
    def program(device, decorate):
        model = mlp().to(device)
        optimizer = optim.AdamW(model.parameters(), 0.1)

        @decorate
        def train(x):
            model(x.to(device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        for step, x in enumerate(batches(14)):
            if step == 5:
                saved = pickle.dumps((model.state_dict(), optimizer.state_dict()))
            if step == 8:
                for each, state in zip((model, optimizer), pickle.loads(saved), strict=True):
                    each.load_state_dict(state)
            train(x)
        return list(model.parameters())

    check(program, replays=5, rtol=1e-4, atol=1e-5)


def test_a_transformers_model_replays_whatever_its_mask():
    def program(device, decorate):
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=5)
        model = transformers.GPT2Model(config).to(device).eval()
        encode = decorate(torch.no_grad()(lambda batch: model(**batch, use_cache=False)))
        results = []
        for length in 4, 4, 4, 2, 3:
            mask = (torch.arange(4) < length)[None].long()
            batch = {"input_ids": torch.randint(5, (1, 4)), "attention_mask": mask}
            results.append(encode({k: x.to(device) for k, x in batch.items()}).last_hidden_state)
        return results

    check(program, replays=2, rtol=1e-4, atol=1e-5)


def unreplayable(device):
    log, state, count = [], {"x": torch.zeros((), device=device)}, torch.zeros(())
    data = itertools.cycle([1.0, 1.0, 1.0, 1.0, 2.0])
    weight = torch.ones((), device=device, requires_grad=True)
    random.seed(0)
    return {
        "on the host, at .*test_replay.py": lambda x: x + 1 if x > 2 else x - 1,
        "changes `log`": lambda x: log.append(x) or x + len(log),
        "changes `x`": lambda x: state.update(x=state["x"] + x) or state["x"],
        "writes to a tensor on the CPU": lambda x: x + count.add_(1),
        "draws on the host": lambda x: x + (random.random() > 0.8),
        "from an iterator": lambda x: x + next(data),
        "a tensor to differentiate": lambda x: x * weight,
    }


@pytest.mark.parametrize("reason", unreplayable("cpu"))
def test_what_cannot_be_replayed_runs_and_is_warned_of_once(reason):
    def program(device, decorate):
        function = decorate(unreplayable(device)[reason])
        return [function(torch.tensor(float(i), device=device)) for i in range(16)]

    with pytest.warns(UserWarning, match=f"not replayed, because it .*{reason}") as caught:
        actual = program("xla", instep.step)
    assert [warning.filename for warning in caught] == [__file__]
    torch.testing.assert_close(actual, program("cpu", plain), check_device=False)


DRAWS = {
    "Random": (lambda: random.Random(0), lambda source: source.random()),
    "a bound method": (lambda: random.Random(0).random, lambda source: source()),
    "Generator": (lambda: np.random.default_rng(0), lambda source: source.random()),
    "RandomState": (lambda: np.random.RandomState(0), lambda source: source.rand()),
    "torch": (
        lambda: torch.Generator().manual_seed(0),
        lambda source: torch.rand((), generator=source).item(),
    ),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_from_a_generator_of_the_host_are_not_frozen(name):
    make, draw = DRAWS[name]

    def program(device, decorate):
        source, x = make(), torch.ones((), device=device)
        function = decorate(lambda: x * 2 if draw(source) < 0.7 else x + 5)
        return [function().item() for _ in range(16)]

    with pytest.warns(UserWarning, match="draws on the host"):
        assert program("xla", instep.step) == program("cpu", plain)


def test_a_generator_that_is_drawn_from_outside_does_not_stop_replay():
    def program(device, decorate):
        holder = types.SimpleNamespace(source=random.Random(0))
        function = decorate(lambda x: x + bool(holder.source))
        return [function(torch.tensor(holder.source.random(), device=device)) for _ in range(5)]

    check(program, replays=3)


def test_an_attribute_that_is_added_later_is_seen():
    def program(device, decorate):
        class Options:
            scale = 1.0

        options, x = Options(), torch.ones((), device=device)
        function = decorate(lambda: x * options.scale + getattr(options, "shift", 0.0))
        results = []
        for name in "unused", "scale", "shift":
            for i in range(4):
                results.append(function())
                if i == 2:
                    setattr(options, name, 3.0)
        return results

    check(program, replays=4)


def test_attributes_that_are_read_without_their_names_are_seen():
    def program(device, decorate):
        options, x = types.SimpleNamespace(alpha=1.0), torch.ones((), device=device)
        function = decorate(lambda: torch.add(x, x, **vars(options)))
        results = [function() for _ in range(3)]
        options.alpha = 4.0
        return results, function()

    check(program, replays=1)


def test_the_globals_of_an_installed_step_function_are_watched():
    def program(device, decorate):
        folder, names = f"{site.getsitepackages()[0]}/trainer", {"scale": 1.0}
        exec(compile("def scaled(x): return x * scale", f"{folder}/model.py", "exec"), names)
        exec(compile("def train(x): return scaled(x)", f"{folder}/train.py", "exec"), names)
        function = decorate(torch.no_grad()(names["train"]))
        x = torch.ones((), device=device)
        results = [function(x) for _ in range(3)]
        names["scale"] = 3.0
        return results, function(x)

    check(program, replays=1)


def test_the_decorator_may_have_parentheses():
    def program(device, decorate):
        function = (instep.step() if decorate is instep.step else plain)(lambda x: x * 2)
        return [function(torch.ones((), device=device)) for _ in range(3)]

    check(program, replays=1)


def test_a_momentum_that_cycles_is_warned_of_with_its_cure():
    def program(device, decorate, cycle_momentum=False):
        model = mlp().to(device)
        optimizer = optim.AdamW(model.parameters())
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9, cycle_momentum=cycle_momentum)

        @decorate
        def train(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        for x in batches(8):
            train(x)
            schedule.step()
        return list(model.parameters())

    with pytest.warns(UserWarning, match="`betas`.*cycle_momentum=False"):
        program("xla", instep.step, cycle_momentum=True)
    check(program, replays=4, rtol=1e-4, atol=1e-5)


def test_errors_reach_the_caller_and_spare_the_function():
    table = torch.arange(3.0).to("xla")
    look_up = instep.step(lambda ids: F.embedding(ids, table[:, None]))
    with pytest.raises(RuntimeError, match="indices"):
        look_up(torch.ones(1))
    for _ in range(3):
        look_up(torch.tensor([1]))
    with counting() as counts:
        with pytest.raises(IndexError, match=r"test_replay\.py:\d+: index 7"):
            look_up(torch.tensor([7])).item()
        assert look_up(torch.tensor([2])).item() == 2
    assert counts["replays"] == 2


def train_in_layout(layout):
    size, device = instep.world_size(), instep.device()
    model = mlp_with_dropout()
    if layout == "tensor":
        instep.parallelize(model, instep.Mesh(tensor=size), {"0": "column", "2": "row"})
    else:
        instep.parallelize(model, instep.Mesh(data=size), shard=layout)
    optimizer = optim.SGD(model.parameters(), 0.1)

    def train(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return instep.all_reduce(loss.detach(), "mean")

    results, start = [], [each.detach().clone() for each in model.parameters()]
    for function in train, instep.step(train):
        torch.xla.manual_seed(0)
        losses = []
        for step, x in enumerate(batches(9)):
            if step in (0, 6):
                for parameter, value in zip(model.parameters(), start, strict=True):
                    parameter.data.copy_(value)
            rank = 0 if layout == "tensor" else instep.ordinal()
            with counting() as counts:
                losses.append(function((x + rank).to(device)).item())
        results.append(losses)
    return results, counts["replays"]


def mlp_with_dropout():
    generator = torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Dropout(), nn.Linear(4, 2, bias=False))
    for parameter in model.parameters():
        parameter.data.normal_(generator=generator)
    return model


def train_in_each_layout():
    return [train_in_layout(layout) for layout in (None, "optimizer", "parameters", "tensor")]


def test_parallel_models_replay_with_their_collectives():
    for layouts in launch_by("shared memory", train_in_each_layout, replicas=2):
        for (expected, actual), replays in layouts:
            assert actual == pytest.approx(expected, rel=1e-5)
            assert replays == 1

"""`@instep.step` and `torch.compile` never give what the plain function would not have."""

import copy
import os
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import instep
from support import counting, launch_by


def compiled(function, **options):
    return torch.compile(function, backend="instep", **options)


def plain(function):
    return function


@pytest.fixture(autouse=True)
def _no_graphs_from_other_tests():
    torch.compiler.reset()


def check(program, replays, peer="cpu", **tolerance):
    """`program(device, decorate)` must give what it gives undecorated, with that many blocks."""
    torch.manual_seed(0)
    with counting() as counts:
        actual = program("xla", compiled)
    torch.manual_seed(0)
    torch.testing.assert_close(actual, program(peer, plain), check_device=False, **tolerance)
    assert counts["replays"] >= replays
    assert counts["fallbacks"] == {}


class Slotted:
    __slots__ = ("weight",)


class Heir(Slotted):
    pass


def hidden_values(monkeypatch):
    """Each gives a way to read a number that a function was not passed, and a way to change it."""
    config, marked, heir, name = types.SimpleNamespace(), torch.ones(1), Heir(), "loss"
    on_cpu, array = torch.ones(()), torch.ones(1 << 19).numpy()
    return {
        "getattr": (
            lambda: getattr(config, f"{name}_weight"),
            lambda value: setattr(config, "loss_weight", value),
        ),
        "tensor's attribute": (lambda: marked.weight, lambda x: setattr(marked, "weight", x)),
        "inherited slot": (lambda: heir.weight, lambda value: setattr(heir, "weight", value)),
        "environment": (
            lambda: float(os.environ["TEST_WEIGHT"]),
            lambda value: monkeypatch.setenv("TEST_WEIGHT", str(value)),
        ),
        "data of a CPU tensor": (lambda: on_cpu, lambda value: on_cpu.data.fill_(value)),
        "large array": (lambda: float(array[-1]), lambda value: array.fill(value)),
    }


@pytest.mark.parametrize("decorate", [instep.step, compiled])
@pytest.mark.parametrize("name", hidden_values(None))
def test_a_value_that_changes_between_calls_is_never_stale(name, decorate, monkeypatch):
    read, write = hidden_values(monkeypatch)[name]
    scaled, x = decorate(lambda x: x * read()), torch.ones(2).to("xla")
    for value in [1.0] * 5 + [3.0] * 3 + [1.0]:
        write(value)
        assert scaled(x).tolist() == [value] * 2


def test_a_step_function_is_one_step_on_the_device_with_detached_results():
    class Trainer:
        def __init__(self):
            self.model = nn.Linear(4, 1).to("xla")

        @instep.step()
        def gradients(self, batch, log):
            loss = self.model(batch["x"]).sum()
            loss.backward()
            log.append(1)
            return {"loss": loss}

    trainer, log = copy.deepcopy(Trainer()), []
    instep.sync()
    with counting() as counts:
        results = [trainer.gradients({"x": torch.ones(2, 4)}, log=log) for _ in range(3)]
    assert (counts["executions"], log) == (3, [1] * 3)
    assert not results[0]["loss"].requires_grad
    assert trainer.model.bias.grad.item() == 6
    assert instep.step(trainer.model)(torch.ones(4)).requires_grad


def test_the_decorator_refuses_what_is_no_function():
    with pytest.raises(TypeError, match=r"Write @instep\.step"):
        instep.step(3)


def train(model, call, inputs, optimizer=None):
    optimizer, losses = optimizer or optim.AdamW(model.parameters(), 0.01), []
    for x in inputs:
        losses.append((loss := call(x)).detach())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses, model.state_dict()


def test_a_graph_joins_the_step_as_a_block_in_each_pass():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).to("xla")
    call, optimizer = compiled(lambda x: model(x).square().mean()), optim.AdamW(model.parameters())
    inputs = [x.to("xla") for x in torch.randn(4, 3, 4)]
    train(model, call, inputs, optimizer)
    with counting() as counts:
        train(model, call, inputs, optimizer)
    assert [counts[name] for name in ("replays", "executions", "compilations")] == [8, 4, 0]
    assert counts["lowerings"] == 0


def test_buffers_channels_last_and_changing_sizes():
    def program(device, decorate):
        layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(36, 1))
        model.to(device, memory_format=torch.channels_last)
        inputs = [torch.randn(rows, 2, 5, 5).to(device) for rows in (3, 3, 3, 4, 5, 4, 5)]
        call = decorate(lambda x: model(x).square().mean())
        return train(model, call, inputs, optim.SGD(model.parameters(), 0.01))

    check(program, replays=6, rtol=1e-4, atol=1e-5)


def test_a_transformers_model_follows_its_mask():
    def program(device, decorate):
        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 16}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        model = transformers.GPT2LMHeadModel(config).eval().to(device)
        call = decorate(model)

        def loss(padding):
            ids, mask = torch.randint(16, (2, 8)), torch.arange(8) < torch.tensor([[8], [padding]])
            ids, mask = ids.to(device), mask.to(device)
            return call(ids, attention_mask=mask, labels=ids, use_cache=False).loss

        return train(model, loss, [8, 8, 5, 3, 8], optim.SGD(model.parameters(), 0.1))

    check(program, replays=6, rtol=1e-4, atol=1e-5)


def test_autocast_and_a_retained_graph():
    def program(device, decorate):
        model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).to(device), torch.randn(2, 4)
        call, results = decorate(lambda x: (model[0](x), model(x))), []
        for is_mixed in False, False, True, True, False:
            with torch.autocast(device, torch.bfloat16, is_mixed):
                y, z = call(x.to(device))
            z[0, 0].backward(retain_graph=True)
            z[1, 1].backward()
            results.append(y.detach())
        return results

    check(program, replays=6)


@pytest.mark.parametrize(
    "call", [F.dropout, lambda x: checkpoint(F.dropout, x, use_reentrant=False)]
)
def test_dropout_draws_anew_in_each_call_and_alike_in_both_passes(call):
    weight = torch.ones(64, device="xla", requires_grad=True)
    noisy = compiled(lambda: call(weight * 2) / 2)
    results = []
    for step in range(6):
        if step in (0, 4):
            torch.manual_seed(0)
        weight.grad = None
        (y := noisy()).sum().backward()
        assert torch.equal(weight.grad, y)
        results.append(tuple(y.tolist()))
    assert len(set(results)) == 4
    assert results[4:] == results[:2]


def test_inputs_that_alias_or_move_and_results_that_alias():
    def program(device, decorate):
        @decorate
        def work(a, b):
            a.add_(1)
            return a * b, b[1:], (a > 2).sum()

        data, results = torch.randn(4, 4).to(device), []
        for i, j in [(0, 1), (0, 1), (0, 1), (2, 2), (3, 1), (0, 1), (3, 1)]:
            results += [x.clone() for x in work(data[i], data[j] if i == j else data[j] * 1)]
        return results, data

    check(program, replays=2)


def test_a_clone_of_a_small_upload_is_not_frozen():
    def program(device, decorate):
        call = decorate(lambda x: x.clone() + 1)
        return [call(torch.full((8, 8), float(i)).to(device)) for i in range(5)]

    check(program, replays=3)


def test_equal_inputs_are_not_taken_to_stay_equal():
    difference, x = compiled(lambda a, b: a - 2 * b), torch.ones(2, device="xla") * 3
    for other, expected in [(x.clone(), -3), (x.clone(), -3), (x + 1, -5), (x.clone(), -3)]:
        assert difference(x, other).tolist() == [expected] * 2


@pytest.mark.filterwarnings("ignore:.*ran on the CPU")
def test_a_graph_that_falls_back_is_not_frozen():
    spectrum = compiled(lambda x: torch.fft.fft(x).abs())
    for x in torch.randn(3, 4):
        torch.testing.assert_close(spectrum(x.to("xla")).cpu(), torch.fft.fft(x).abs())


def test_a_label_from_the_host_raises_at_the_call_of_a_block():
    scores = torch.randn(3, 4).to("xla")
    loss = compiled(lambda labels: F.cross_entropy(scores, labels[1:] - 1))
    for _ in range(3):
        expected = loss(torch.tensor([0, 1, 2, 3]).to("xla")).item()
    with counting() as counts, pytest.raises(IndexError, match="index 4 is not a label"):
        loss(torch.tensor([0, 1, 5, 3]).to("xla"))
    assert counts["recorded_ops"] == 0
    assert loss(torch.tensor([0, 1, 2, 3]).to("xla")).item() == expected


def test_each_micro_batch_is_its_own_program():
    model = nn.Linear(4, 1).to("xla")
    call = compiled(lambda x: model(x).sum())
    with counting() as counts:
        for x in torch.randn(6, 2, 4):
            call(x.to("xla")).backward()
    assert (counts["executions"], counts["compilations"] <= 2) == (5, True)


def train_in_each_layout():
    def losses(layout, decorate):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2), nn.BatchNorm1d(2))
        if layout == "tensor":
            instep.parallelize(model, instep.Mesh(tensor=2), {"0": "column", "2": "row"})
        else:
            instep.parallelize(model, instep.Mesh(data=2), shard=layout)
        inputs = torch.randn(5, 3, 4) + (layout != "tensor") * instep.ordinal()
        sgd = optim.SGD(model.parameters(), 0.1)
        call = decorate(lambda x: model(x).exp().mean())
        return [loss.item() for loss in train(model, call, inputs.to("xla").unbind(), sgd)[0]]

    layouts = None, "optimizer", "parameters", "tensor"
    return [(losses(layout, compiled), losses(layout, plain)) for layout in layouts]


def test_parallel_models_compile_with_their_collectives():
    for layouts in launch_by("shared memory", train_in_each_layout, replicas=2):
        for actual, expected in layouts:
            assert actual == pytest.approx(expected, rel=1e-5)


def test_what_the_host_draws_inside_a_graph_is_drawn_in_every_call():
    def noisy(x):
        return (y := 2 * x) + torch.randn_like(y, device="cpu").to(y.device)

    compiled, x = torch.compile(noisy, backend="instep"), torch.ones(1).to("xla")
    assert len({compiled(x).item() for _ in range(5)}) == 5


def test_writes_to_arguments_that_hold_cpu_tensors_last():
    @instep.step
    def count(state, losses, pair):
        state["steps"] += 1
        state["total"].add_(pair[0].sum())
        losses.append(state["total"].cpu())
        return pair[1].device.type

    state, losses, x = {"steps": 0, "total": torch.zeros(())}, [], torch.ones(2)
    total = state["total"]
    assert [count(state, losses, (x, x)) for _ in range(3)] == ["xla"] * 3
    assert state["total"] is total
    assert (state["steps"], total.item(), torch.stack(losses).tolist()) == (3, 6, [2, 4, 6])


def test_a_batch_that_is_returned_is_on_the_device():
    batch = transformers.modeling_outputs.BaseModelOutput(torch.ones(2))
    found = instep.step(lambda given: given)(batch)
    assert [x.device.type for x in (found[0], found.last_hidden_state)] == ["xla"] * 2
    assert batch[0].is_cpu
    assert batch.last_hidden_state.is_cpu

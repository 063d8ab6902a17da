"""A split activation behaves as the whole tensor: tests/programs/activations.py."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from activation_uses import CASES, LAYOUTS, PLAN, Model, Use, batch
from common import assert_close, is_split
from llama import llama, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

import instep
from instep._base.native import core
from program_support import run_program
from quick_compiler import launcher


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    return run_program("activations.py", tmp_path_factory.mktemp("activations"), replicas=2)


@pytest.fixture(scope="module")
def on_four(tmp_path_factory):
    return run_program("activations.py", tmp_path_factory.mktemp("activations"), replicas=4)


@pytest.fixture(scope="module")
def launch():
    with launcher() as launch:
        yield launch


@pytest.mark.parametrize("case", CASES)
def test_a_use_of_the_activations_gets_eagers_result(request, case):
    layout, use = CASES[case]
    data, model = LAYOUTS[layout][0], Model()
    expected = [use.outcome(model, ids) for ids in batch(data)]
    torch.optim.SGD(model.parameters(), 0.5 / data).step()
    results = request.getfixturevalue("on_two" if data == 1 else "on_four")[case]
    for ordinal, found in enumerate(results):
        assert_close(found, (expected[ordinal // 2], model.state_dict()))


def test_a_loss_on_hidden_states_and_a_read_by_one_replica(on_two):
    model = llama()
    states = model(tokens(0), output_hidden_states=True).hidden_states
    sum(each[:, 1:].square().mean() for each in states).backward()
    norm = model.model.layers[0].post_attention_layernorm.weight
    assert_close(on_two["hidden_states_of_llama"][1], [*states, norm.grad])


def test_compiled_blocks_take_split_activations(on_two):
    model = Model()
    for _ in range(2):
        Use(hidden=["mean"]).outcome(model, batch(1)[0])
        torch.optim.SGD(model.parameters(), 0.5).step()
        model.zero_grad()
    assert_close(on_two["compiled"], [model.state_dict()] * 2)


def split(x, dim):
    """`x`, as a column layer would leave it. On the CPU it stays as it is."""
    if not x.is_xla:
        return x.movedim(dim, -1).clone().movedim(-1, dim)
    own = core.own_features(x.movedim(dim, -1), ())
    return core.as_whole_features(own, x.size(dim), 1, ()).movedim(-1, dim)


def written(x, dim):
    y = x.clone()
    y.narrow(dim, x.size(dim) // 2, 1).mul_(3)
    return y


def ramp(*shape, like):
    return torch.linspace(-1, 1, torch.Size(shape).numel(), device=like.device).view(shape)


OPS = {
    "split": split,
    "written": written,
    "transpose": lambda x, d: x.transpose(0, d),
    "flatten": lambda x, d: x.flatten(d - 1, d) if d else x.unsqueeze(0),
    "halve": lambda x, d: x.unflatten(d, (2, -1)) if x.size(d) % 2 == 0 else x.unsqueeze(d),
    "slice": lambda x, d: x.narrow(d, x.size(d) // 2, x.size(d) - x.size(d) // 2),
    "expand": lambda x, d: x.narrow(d, 0, 1).expand_as(x) + x,
    "whole": lambda x, _: ramp(*x.shape, like=x) * x.sin(),
    "broadcast": lambda x, _: x + ramp(x.size(-1), like=x),
    "unlike": lambda x, d: x * split(x.cos(), d),
    "cat": lambda x, d: torch.cat([x, ramp(*x.shape, like=x)], d),
    "pad": lambda x, d: F.pad(x, [0, 0] * (x.dim() - 1 - d) + [1, 1]),
    "select": lambda x, d: x.index_select(d, torch.tensor([0, 0], device=x.device)),
    "sum": lambda x, d: x.sum(d, keepdim=x.dim() < 3),
    "mean": lambda x, d: x - x.mean(d, keepdim=True) / 2,
    "amax": lambda x, d: x + x.amax(d, keepdim=True),
    "softmax": lambda x, d: x.softmax(d) + x,
    "cumsum": lambda x, d: x.cumsum(d),
    "product": lambda x, _: x @ ramp(x.size(-1), 4, like=x),
    "gram": lambda x, _: (x.mT @ x).tanh(),
    "double": lambda x, _: x.double().contiguous().float(),
}


def outcome_of_chain(seed, device):
    draw = random.Random(seed)
    shape = [draw.choice([2, 3, 4, 6]) for _ in range(3)]
    start = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    start = start.to(device).requires_grad_()
    x = split(start, draw.randrange(3))
    for name in draw.choices(list(OPS), k=5):
        x = OPS[name](x, draw.randrange(x.dim())) if x.dim() > 1 else x.unsqueeze(0)
    (x * ramp(*x.shape, like=x)).sum().backward()
    return x.detach().cpu(), start.grad.cpu()


def test_drawn_chains_of_views_and_ops_on_split_tensors_match_eager(launch):
    seeds = range(60)
    for found in launch(lambda: [outcome_of_chain(x, "xla") for x in seeds], replicas=2):
        for seed in seeds:
            expected = outcome_of_chain(seed, "cpu")
            torch.testing.assert_close(found[seed], expected, atol=1e-4, rtol=1e-4)


def test_dropout_draws_what_one_device_would(launch):
    layers = nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 4), nn.Dropout()

    def replica(model):
        whole, outputs = copy.deepcopy(model).to("xla"), []
        plan = {"0.0": "column", "0.2": "row", "1": "block"}
        instep.parallelize(model, instep.Mesh(tensor=2), plan, sequence_parallel=True)
        for each in whole, model:
            torch.xla.manual_seed(1)
            x = each[0][:2](each(torch.ones(2, 4, 4, device="xla")))
            outputs.append([y.cpu() for y in torch.native_dropout(x, 0.25, True)])
        return outputs

    model = nn.Sequential(nn.Sequential(*layers), nn.Sequential(*copy.deepcopy(layers)))
    for expected, found in launch(replica, model, replicas=2):
        assert_close(found, expected)


def test_attention_on_split_heads_drops_what_one_device_would(launch):
    def replica(model):
        whole, results = copy.deepcopy(model).to("xla"), []
        instep.parallelize(model, instep.Mesh(tensor=2))
        for each in whole, model:
            torch.xla.manual_seed(1)
            loss = each(rows := tokens(0).to("xla"), labels=rows).loss
            loss.backward()
            results.append(
                [loss.detach().cpu(), each.model.layers[0].input_layernorm.weight.grad.cpu()]
            )
        return results

    model = llama().train()
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    for expected, found in launch(replica, model, replicas=2):
        assert_close(found, expected)


def test_activations_stay_split_between_the_layers(launch):
    def replica(model):
        instep.parallelize(model, instep.Mesh(tensor=2), PLAN, sequence_parallel=True)
        seen = {}

        class Watch(Use):
            def at(self, site, x):
                seen.setdefault(site, is_split(x))
                return x

        Watch().outcome(model, batch(1)[0].to("xla"))
        return seen

    sites = "heads", "stream", "gate", "hidden", "between", "logits"
    assert launch(replica, Model(), replicas=2) == [dict.fromkeys(sites, True)] * 2


def test_a_part_of_its_own_shape_may_meet_split_tokens(launch):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.up, self.down = (nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            return checkpoint(self.body, x, use_reentrant=False)

        def body(self, x):
            x = self.first(x)
            gate = x.mean(-1, keepdim=True)
            return self.down(F.gelu(self.up(x)) * gate)

    def outcome(model, device):
        y = model(ramp(2, 4, 4, like=torch.empty(0, device=device)))
        y.sin().sum().backward()
        return y.detach().cpu(), model[0].first.bias.grad.cpu()

    def replica(model):
        plan = {"first": "row", "up": "column_local", "down": "row", "0": "block"}
        instep.parallelize(model, instep.Mesh(tensor=2), plan, sequence_parallel=True)
        return outcome(model, "xla")

    model = nn.Sequential(Gated())
    assert_close(launch(replica, model, replicas=2), [outcome(model, "cpu")] * 2)


def test_weights_gradients_and_statistics_that_meet_a_split_tensor_stay_whole(launch):
    def outcome(model, device):
        importance = torch.ones(4, device=device)
        model[1].bias.register_hook(lambda grad: 2 * grad)
        hidden = model[0](torch.ones(2, 4, device=device))
        hidden.register_hook(lambda grad: (importance.add_(grad.abs().sum(0)), None)[1])
        with torch.no_grad():
            model[2].weight.mul_(hidden.abs().mean(0))
        model[2](hidden.sin() + model[1].bias).sum().backward()
        return model[2].weight.norm().item(), importance, model[1].bias.grad

    def replica(model):
        instep.parallelize(model, instep.Mesh(tensor=2), {"0": "column", "2": "row"})
        norm, *tensors = outcome(model, "xla")
        return [norm, *(each.cpu() for each in tensors)] if instep.ordinal() else None

    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    assert_close(launch(replica, model, replicas=2)[1], outcome(model, "cpu"))


@pytest.mark.parametrize("style", ["column", "column_local"])
@pytest.mark.parametrize("by_sequence", [False, True])
def test_a_gradient_may_be_differentiated_and_fed_back(launch, style, by_sequence):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.up, self.down = (nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            x = self.first(x)
            return self.down(self.up(x).tanh() / x.square().mean(-1, keepdim=True).add(0.5))

    def outcome(model, device):
        x = ramp(2, 4, 4, like=torch.empty(0, device=device)).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        (model(x - slope).square().mean() + slope.square().sum()).backward()
        return [each.grad.cpu() for each in (x, *model.parameters())]

    def replica(model):
        plan = {"0": "block", "0.up": style, "0.down": "row"}
        instep.parallelize(model, instep.Mesh(tensor=2), plan, sequence_parallel=by_sequence)
        return outcome(model, "xla")

    torch.manual_seed(0)
    model = nn.Sequential(Gated())
    assert_close(launch(replica, model, replicas=2), [outcome(model, "cpu")] * 2)


def test_what_stands_for_the_whole_is_not_joined_again(launch):
    def replica(model):
        plan = {"block.0": "column", "block.1": "row", "block": "block"}
        instep.parallelize(model, instep.Mesh(tensor=2), plan, sequence_parallel=True)
        x = torch.ones(2, 4, device="xla")
        for layer in model.block:
            for mapping in instep.nn.reduce_from_region, instep.nn.gather_from_region:
                with pytest.raises(ValueError, match=r'stands for the whole.*"column_local"'):
                    mapping(F.gelu(layer(x)).sum(0))

    block = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    launch(replica, nn.ModuleDict({"block": block}), replicas=2)


def test_a_read_by_one_replica_is_an_error_that_names_the_line():
    def replica(model):
        instep.parallelize(model, instep.Mesh(tensor=2), {"0": "column"})
        hidden = model(torch.ones(2, 4, device="xla"))
        return hidden.cpu() if instep.ordinal() else instep.barrier()

    with pytest.raises(RuntimeError, match=r"joining of a split activation.*test_activations.py"):
        instep.launch(replica, (nn.Sequential(nn.Linear(4, 4)),), replicas=2)

"""Recurrent layers, which are one kernel on the CPU."""

import copy
import random

import pytest
import torch
from kernel_support import MARKS
from torch import nn
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves, tree_map

from support import counting

pytestmark = MARKS

CELLS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options),
}


def outcome(layer, x, state, lengths, order, *destination):
    layer = copy.deepcopy(layer).to(*destination)
    x, state = tree_map(lambda each: each.to(*destination, copy=True).requires_grad_(), (x, state))
    given = x
    if lengths is not None:
        given = rnn.pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    output, last = layer(given, state)
    results = [output if lengths is None else output.data, *tree_leaves(last)]
    sources = [x, *tree_leaves(state), *layer.parameters()]
    for level in range(order):
        loss = sum(each.square().sum() for each in results[-len(sources) :])
        results += torch.autograd.grad(loss, sources, create_graph=level + 1 < order)
    return [each.detach().cpu().double() for each in results]


def compare(draw, cell, dtype=torch.float32, order=1):
    inputs, width, samples, steps = (draw.randint(1, most) for most in (30, 70, 19, 9))
    options = {name: draw.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    layer = CELLS[cell](inputs, width, num_layers=draw.randint(1, 2), **options).to(dtype)
    x = torch.randn(steps, samples, inputs).transpose(0, int(layer.batch_first)).to(dtype)
    states = torch.randn(2, layer.num_layers * (1 + layer.bidirectional), samples, width).to(dtype)
    lengths = draw.choice([None, torch.randint(1, steps + 1, (samples,))])
    arguments = layer, x, tuple(states) if cell == "lstm" else states[0], lengths, order
    with counting() as counts:
        actual = outcome(*arguments, "xla")
    assert counts["fallbacks"] == {}
    for ours, exact in zip(actual, outcome(*arguments, torch.float64), strict=True):
        roundings = 32 if dtype == torch.float32 else 4
        assert (ours - exact).norm() <= roundings * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("cell", CELLS)
def test_drawn_layers(cell):
    draw = random.Random(cell)
    for _ in range(5):
        compare(draw, cell)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_layers_of_16_bits(cell, dtype):
    compare(random.Random(0), cell, dtype)


@pytest.mark.parametrize("cell", CELLS)
def test_the_second_derivative(cell):
    compare(random.Random(4), cell, order=2)


def test_a_mistake_raises_eagers_error():
    def error_on(device):
        with pytest.raises(RuntimeError) as raised:
            nn.LSTM(3, 4).to(device)(torch.ones(2, 2, 5).to(device))
        return str(raised.value)

    assert error_on("xla") == error_on("cpu")

"""What the programs share with the tests that run them: a model, its data, and eager's answer."""

import sys
import traceback
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

PLAN = {"up": "column", "down": "row"}
# All the replicas' samples in one step.
BATCH = 8


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.down(self.up(x).tanh())


def samples(count=32):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, 4, generator=generator)
    return TensorDataset(x, x[:, :3].argmax(1))


def batches(epochs=1, shuffled=False):
    """Whole batches. Shuffled, they are those that a DistributedSampler's ranks hold together."""
    for epoch in range(epochs):
        generator = torch.Generator().manual_seed(epoch)
        order = torch.randperm(32, generator=generator) if shuffled else torch.arange(32)
        yield from (samples()[part] for part in order.split(BATCH))


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def contrastive_loss(own, everyones, first):
    """Each sample must pick itself out of the whole batch."""
    labels = torch.arange(len(own), device=own.device) + first
    return F.cross_entropy(own @ everyones.T, labels)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def eager(steps, optimizer=sgd, loss=loss_of, clip=None, accumulate=1, model=None):
    """The weights that one CPU device ends with. A loss of None skips the backward pass."""
    model = model or Net()
    optimizer = optimizer(model.parameters())
    for index, batch in enumerate(steps, 1):
        if (value := loss(model, batch)) is not None:
            (value / accumulate).backward()
        if index % accumulate == 0:
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def weights_of(model):
    return {name: value.detach().cpu().clone() for name, value in model.state_dict().items()}


def is_split(activation):
    from instep._base.native import core

    return core.Block.signature_of([activation]) == b""


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def error_of(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def folder():
    """Where a program leaves its files: its first argument."""
    return Path(sys.argv[1])


def record(cases, label):
    """Runs each case, and saves what it returns for the test of its name."""
    results = {}
    for case in cases:
        if sys.argv[2:] and case.__name__ not in sys.argv[2:]:
            continue
        try:
            results[case.__name__] = case()
        except Exception:
            results[case.__name__] = Failure(traceback.format_exc())
    torch.save(results, folder() / f"results-{label}.pt")


class Failure(str):
    pass

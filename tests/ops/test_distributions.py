"""The device's random numbers are not the CPU's, so their distributions are compared."""

import torch
import torch.nn.functional as F

from support import counting

COUNT = 20_000


def draws(device):
    def new(dtype=torch.float32):
        return torch.empty(COUNT, dtype=dtype, device=device)

    ramp = torch.linspace(0, 1, COUNT, device=device)
    weights = torch.tensor([0.0, 1, 2, 0, 5, 2]).to(device)
    rows = weights.expand(COUNT, 6)
    return {
        "exponential": new().exponential_(2.5),
        "cauchy": new().cauchy_(1, 0.5),
        "log normal": new().log_normal_(0.3, 0.7),
        "geometric": new(torch.int64).geometric_(0.3),
        "integers": new(torch.int64).random_(-3, 9),
        "bytes": new(torch.uint8).random_(),
        "normal": torch.normal(ramp * 3, ramp + 0.1),
        "bernoulli": torch.bernoulli(ramp) * ramp,
        "permutation": torch.randperm(COUNT, device=device).diff(),
        "one class": torch.multinomial(rows, 1),
        "second class": torch.multinomial(rows, 2)[:, 1],
        "with replacement": torch.multinomial(weights, COUNT, replacement=True),
        "dropout": torch.native_dropout(ramp, 0.3, True)[0],
        "random slopes": F.rrelu(-torch.ones_like(ramp), training=True),
    }


def test_each_distribution_is_eagers():
    with counting() as counts:
        actual = {name: x.cpu() for name, x in draws("xla").items()}
    assert counts["fallbacks"] == {}
    for name, expected in draws("cpu").items():
        assert (actual[name].dtype, actual[name].shape) == (expected.dtype, expected.shape), name
        ours, theirs = (x.flatten().double().sort().values for x in (actual[name], expected))
        both = torch.cat([ours, theirs])
        gaps = torch.searchsorted(ours, both, right=True) - torch.searchsorted(
            theirs, both, right=True
        )
        # Kolmogorov and Smirnov's test, at a level of one in a million.
        assert gaps.abs().max() / COUNT < 0.027, name

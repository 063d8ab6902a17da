"""Every optimizer of torch.optim, in each of its implementations, against eager PyTorch."""

import copy
import inspect

import pytest
import torch

from support import counting

DENSE = [
    kind
    for kind in vars(torch.optim).values()
    if inspect.isclass(kind) and kind not in (torch.optim.Optimizer, torch.optim.SparseAdam)
]
FUSED = {
    torch.optim.Adam: {"amsgrad": True, "weight_decay": 0.1},
    torch.optim.AdamW: {"maximize": True},
    torch.optim.SGD: {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    torch.optim.Adagrad: {"lr_decay": 0.1, "weight_decay": 0.1},
}
# These read a value and branch on it, or put a changing number of terms into a step.
BRANCH = (torch.optim.LBFGS, torch.optim.RAdam)


def train(device, kind, scaler=None, **options):
    """Returns the weights, and the metrics of the last two steps."""
    torch.manual_seed(0)
    weights = [torch.randn(4, 3).to(device).requires_grad_() for _ in range(2)]
    optimizer = kind(weights, **{"lr": 0.05} | copy.deepcopy(options))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

    def step(factor):
        x = (torch.randn(4, 3) * factor).to(device)

        def closure():
            optimizer.zero_grad()
            loss = (weights[0] * x - weights[1]).square().mean()
            (scaler.scale(loss) if scaler else loss).backward()
            return loss

        if scaler:
            closure()
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step(closure)
        schedule.step()

    for factor in (1, 1, torch.inf if scaler else 1):
        step(factor)
    with counting() as counts:
        step(1)
        step(1)
    return [weight.detach().cpu() for weight in weights], counts


def check(kind, **options):
    actual, counts = train("xla", kind, **options)
    expected, _ = train("cpu", kind, **options)
    tolerance = 1e-2 if kind is torch.optim.Muon else 1e-4  # Muon computes in bfloat16.
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert counts["fallbacks"] == {}
    assert counts["compilations"] == 0 or kind in BRANCH


@pytest.mark.parametrize("kind", DENSE, ids=lambda kind: kind.__name__)
@pytest.mark.usefixtures("either_way")
def test_an_optimizer_matches_eager(kind):
    check(kind, **({"max_iter": 2, "history_size": 2} if kind is torch.optim.LBFGS else {}))
    if "foreach" in inspect.signature(kind).parameters:
        check(kind, foreach=True)


@pytest.mark.parametrize("kind", FUSED, ids=lambda kind: kind.__name__)
@pytest.mark.usefixtures("either_way")
def test_a_fused_optimizer_matches_eager(kind):
    check(kind, fused=True, **FUSED[kind])
    check(kind, fused=True, lr=torch.tensor([0.05]))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.usefixtures("either_way")
def test_a_gradient_scaler_skips_the_step_that_overflows(fused):
    scalers = {device: torch.amp.GradScaler(device, growth_interval=2) for device in ("xla", "cpu")}
    actual, counts = train("xla", torch.optim.AdamW, scalers["xla"], fused=fused)
    expected, _ = train("cpu", torch.optim.AdamW, scalers["cpu"], fused=fused)
    torch.testing.assert_close(actual, expected)
    assert scalers["xla"].get_scale() == scalers["cpu"].get_scale() == 2**17
    assert counts["fallbacks"] == {}

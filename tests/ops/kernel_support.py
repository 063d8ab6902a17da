"""Compares the ops that have CPU kernels with eager PyTorch in float64."""

import pytest
import torch

from support import counting

MARKS = [
    pytest.mark.usefixtures("either_way"),
    pytest.mark.usefixtures("all_on_device"),
    pytest.mark.cpu_only("it tests the CPU's kernels"),
]

# Errors are measured against the largest element of each result, in rounding steps of its dtype.
ROUNDINGS = {torch.float32: 16, torch.float64: 64, torch.bfloat16: 2, torch.float16: 2}
# What the tuned kernels take.
FLOATS = torch.float32, torch.bfloat16, torch.float16


def values_and_gradients(cases, convert):
    results = []
    for function, *operands in cases:
        operands = [convert(x).detach().requires_grad_(x.is_floating_point()) for x in operands]
        output = function(*operands)
        results.append(output.detach())
        if output.requires_grad:
            # Small integers, which every dtype holds exactly.
            cotangent = (torch.arange(output.numel()) * 7 % 5 - 2).view(output.shape).to(output)
            inputs = [x for x in operands if x.requires_grad]
            grads = torch.autograd.grad(output, inputs, cotangent, allow_unused=True)
            results += [grad for grad in grads if grad is not None]
    return results


def check(cases, dtype=torch.float32):
    """Each case is a function and its operands. All run in one program, and again in float64."""

    def rounded(x):
        return x.to(dtype) if x.is_floating_point() else x

    def exact(x):
        return rounded(x).double() if x.is_floating_point() else x

    with counting() as counts:
        actual = [x.cpu() for x in values_and_gradients(cases, lambda x: rounded(x).to("xla"))]
    assert counts["fallbacks"] == {}
    expected = values_and_gradients(cases, exact)
    for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours.dtype == dtype
        largest = max(theirs.nan_to_num(0, 0, 0).abs().flatten().tolist(), default=0)
        torch.testing.assert_close(
            ours.double(),
            theirs,
            rtol=0,
            atol=ROUNDINGS[dtype] * torch.finfo(dtype).eps * largest,
            equal_nan=True,
            msg=lambda words, i=i: f"Result {i}: {words}",
        )


def randn(*shapes):
    return [torch.randn(shape) for shape in shapes]


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def with_its_gradient(function):
    """So that `check` reaches the second derivative."""

    def gradient(x, *rest):
        return torch.autograd.grad(function(x, *rest).square().sum(), x, create_graph=True)[0]

    return gradient

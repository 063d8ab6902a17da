"""Holds each of the platform's forms of attention to float64. On a GPU, most are cuDNN's."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F

import instep


def results_of(attend, operands):
    *given, cotangent = (x.detach().requires_grad_() for x in operands)
    output = attend(*given)
    return [
        x.detach().cpu().double() for x in (output, *torch.autograd.grad(output, given, cotangent))
    ]


torch.manual_seed(0)
cases = [(4, 77, 64, None), (2, 256, 128, 0.05), (1, 1100, 36, None)]
for dtype, is_causal, case in itertools.product(
    (torch.bfloat16, torch.float16), (True, False), cases
):
    key_heads, length, width, scale = case
    operands = [
        torch.randn(2, heads, length, width).to(dtype) for heads in (4, key_heads, key_heads, 4)
    ]
    attend = partial(
        F.scaled_dot_product_attention, is_causal=is_causal, scale=scale, enable_gqa=True
    )
    actual = results_of(attend, [x.to(instep.device()) for x in operands])
    exact = results_of(attend, [x.double() for x in operands])
    error = max((ours - x).norm() / x.norm() for ours, x in zip(actual, exact, strict=True))
    print(f"{dtype}, causal {is_causal}, {case}: off by {error:.1e}")
    assert error < 2 * torch.finfo(dtype).eps

"""Attention, by the CPU's kernels and as plain StableHLO."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_support import FLOATS, MARKS, check, randn, values_and_gradients, with_its_gradient
from torch.utils.flop_counter import FlopCounterMode

from support import counting, peak_bytes_of

pytestmark = MARKS


def attend(query, key, value, mask=None, **options):
    return F.scaled_dot_product_attention(query, key, value, mask, **options)


def attend_with_fixed_mask(query, key, value, mask, **options):
    return attend(query, key, value, mask.detach(), **options)


@pytest.mark.usefixtures("each_path")
def test_attention():
    def operands(heads=4):
        return randn((2, 4, 5, 6), (2, heads, 7, 6), (2, heads, 7, 6))

    visible = torch.rand(2, 1, 5, 7) < 0.6
    visible[0, 0, 2] = False
    check(
        [
            (attend, *operands(), visible),
            (attend_with_fixed_mask, *operands(), torch.randn(5, 1)),
            (attend, *operands(), torch.randn(1, 4, 5, 7)),  # This mask has a gradient.
            (partial(attend, is_causal=True, enable_gqa=True), *operands(heads=2)),
            (partial(attend, enable_gqa=True), *operands(heads=1), torch.randn(5, 7)),
            (partial(attend, scale=0.7), *randn((3, 5, 6), (3, 7, 6), (3, 7, 2))),
        ]
    )


@pytest.mark.usefixtures("each_path")
def test_attention_of_queries_that_a_finite_mask_hides():
    """float32 loses the scores under such a mask, so float64 is no oracle."""
    mask = torch.zeros(5, 7)
    mask[1], mask[3] = torch.finfo().min, -1e9
    operands = randn((2, 2, 5, 6), (2, 2, 7, 6), (2, 2, 7, 6))
    cases = [
        (attend_with_fixed_mask, *operands, mask),
        (attend_with_fixed_mask, *operands, mask[None]),
        (attend_with_fixed_mask, *(x.mT.contiguous().mT for x in operands), mask),
    ]
    actual = [x.cpu() for x in values_and_gradients(cases, lambda x: x.to("xla"))]
    torch.testing.assert_close(actual, values_and_gradients(cases, torch.clone))


def test_attention_over_long_and_ragged_sequences():
    def operands(queries, keys, width, key_heads=2):
        return randn((2, 2, queries, width), *[(2, key_heads, keys, width)] * 2)

    causal = partial(attend, is_causal=True, enable_gqa=True)
    check(
        [
            (causal, *operands(211, 211, 16)),
            (causal, *operands(100, 37, 20, key_heads=1)),
            (causal, *operands(13, 130, 1)),
            (causal, *operands(129, 128, 70)),
            (attend, *operands(3, 2000, 8)),
            (attend_with_fixed_mask, *operands(131, 77, 16), torch.randn(2, 1, 131, 77)),
            (partial(attend, scale=-0.2), *operands(1, 300, 40)),
            (attend, *operands(99, 50, 8), torch.rand(2, 1, 1, 50) < 0.7),
            (lambda *each: attend(*(x.mT for x in each)), *operands(9, 9, 9)),
        ]
    )


def test_attention_drops_weights_and_differentiates_those_it_kept():
    query, key = (x.to("xla") for x in randn((2, 4, 16, 16), (2, 2, 16, 16)))
    # With these values, the output is the weights themselves.
    value = torch.eye(16).expand(2, 2, 16, 16).to("xla").requires_grad_()
    with counting() as counts:
        whole = attend(query, key, value, enable_gqa=True).detach()
        dropped = attend(query, key, value, dropout_p=0.25, enable_gqa=True)
        dropped.sum().backward()
        whole, dropped, grad = whole.cpu(), dropped.detach().cpu(), value.grad.cpu()
    assert counts["fallbacks"] == {}
    kept = dropped != 0
    assert 0.7 < kept.float().mean() < 0.8
    torch.testing.assert_close(dropped, whole * kept / 0.75)
    torch.testing.assert_close(grad[..., 0], dropped.view(2, 2, 32, 16).sum(2))


def drawn_mask(draw, heads, queries, keys):
    distance = torch.arange(queries)[:, None] - torch.arange(keys)
    window = (distance >= 0) & (distance < draw.randint(1, 300))
    lengths = torch.tensor([draw.randint(1, keys), keys]).view(2, 1, 1, 1)
    return draw.choice(
        [
            window,
            torch.arange(keys) < lengths,
            window & (torch.arange(keys) >= keys - lengths),  # Some queries see nothing.
            torch.arange(queries)[:, None] // 90 == torch.arange(keys) // 90,
            torch.randn(1, heads, queries, keys),
            torch.randn(keys).masked_fill(~window, -math.inf),
        ]
    )


def drawn_operands(draw, longest):
    key_heads, width = draw.randint(1, 2), draw.choice([3, 16, 40, 64, 72])
    heads = key_heads * draw.randint(1, 3)
    queries, keys = (draw.randint(2, longest) for _ in range(2))
    return randn(
        (2, heads, queries, width),
        (2, key_heads, keys, width),
        (2, key_heads, keys, draw.choice([width, width, 24])),
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_drawn_masks_and_biases(dtype):
    draw, cases = random.Random(0), []
    for _ in range(14):
        query, key, value = drawn_operands(draw, 600)
        mask = drawn_mask(draw, *query.shape[1:3], key.size(2))
        function = partial(draw.choice([attend, attend_with_fixed_mask]), enable_gqa=True)
        cases.append((function, query, key, value, mask))
    check(cases, dtype)


def attend_with_dropout(query, key, value, mask=None, *, chance, **options):
    """On the CPU, the formula with the weights that the device drops."""
    torch.manual_seed(1)
    if query.is_xla:
        return attend(query, key, value, mask, dropout_p=chance, enable_gqa=True, **options)
    # With these values, the output is the weights themselves.
    identity = torch.eye(key.size(2)).expand(*key.shape[:2], -1, -1)
    zeros = (torch.zeros(x.shape).to("xla") for x in (query, key))
    kept = attend(*zeros, identity.to("xla"), dropout_p=chance, enable_gqa=True).cpu() != 0
    weights = attend(query, key, identity.to(query), mask, enable_gqa=True, **options)
    values = value.repeat_interleave(query.size(1) // key.size(1), 1)
    return (weights * kept / (1 - chance)) @ values


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_drawn_dropout(dtype):
    draw, cases = random.Random(0), []
    for is_causal in True, False, False, True, False:
        query, key, value = drawn_operands(draw, 400)
        masks = [] if is_causal else [drawn_mask(draw, *query.shape[1:3], key.size(2))]
        function = partial(attend_with_dropout, chance=draw.choice([0.1, 0.5]), is_causal=is_causal)
        cases.append((function, query, key, value, *masks))
    check(cases, dtype)


@pytest.mark.parametrize("each_path", ["plain"], indirect=True)
def test_the_plain_form_of_long_attention_goes_in_blocks(each_path):
    def operands(queries, keys):
        return randn((1, 2, queries, 4), (1, 1, keys, 4), (1, 1, keys, 4))

    grouped = partial(attend, enable_gqa=True)
    check(
        [
            (partial(grouped, is_causal=True), *operands(2600, 2600)),
            (partial(grouped, is_causal=True), *operands(1100, 700)),
            (grouped, *operands(1536, 90), torch.rand(1536, 90) < 0.5),
            (grouped, *operands(1025, 90), torch.rand(1, 1, 1, 90) < 0.5),
            (partial(attend_with_dropout, chance=0.3, is_causal=True), *operands(1300, 1100)),
        ]
    )


def test_dropped_weights_are_independent():
    zeros = torch.zeros(2, 2, 256, 8).to("xla")
    identity = torch.eye(256).expand(2, 2, -1, -1).to("xla")
    draws = [attend(zeros, zeros, identity, dropout_p=0.5).cpu() for _ in range(2)]
    signs = (torch.stack(draws) != 0) * 2.0 - 1
    pairs = [signs * signs.roll(1, dim) for dim in range(5)]
    corners = pairs[3] * pairs[3].roll(1, 4)
    assert max(x.mean().abs() for x in (signs, signs * signs.mT, corners, *pairs)) < 0.01


def test_the_second_derivative():
    function = with_its_gradient(partial(attend_with_dropout, chance=0.3))
    check([(function, *randn((2, 4, 9, 5), (2, 2, 11, 5), (2, 2, 11, 3), (4, 9, 11)))])


def test_a_dispatch_mode_sees_the_ops_that_it_knows():
    def operations(device):
        x = torch.ones(2, 2, 8, 4).to(device)
        with FlopCounterMode(display=False) as counter:
            attend(x, x, x, dropout_p=0.1)
        return counter.get_total_flops()

    assert operations("xla") == operations("cpu") > 0


def test_memory_is_linear_in_the_length():
    def peak(length):
        x = torch.randn(1, 2, length, 16).to("xla").requires_grad_()
        mask = (torch.arange(length) < length - 7).view(1, 1, 1, -1).to("xla")
        return peak_bytes_of(lambda: attend(x, x, x, mask, dropout_p=0.1).sum().backward())

    assert all(peak(length) < 1024 * length for length in (2048, 8192))

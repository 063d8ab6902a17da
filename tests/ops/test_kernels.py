"""The ops that have CPU kernels, with those and as plain StableHLO, against eager PyTorch."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_support import FLOATS, MARKS, channels_last, check, randn, values_and_gradients

from support import assert_same_bits, counting

pytestmark = MARKS


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: F.conv2d(x, x[:, :1]),
        lambda x: F.conv2d(x[..., :2], x),
        lambda x: F.conv2d(x, x, x[0, 0, 0]),
        lambda x: F.conv2d(x, x, stride=0),
        lambda x: F.conv2d(x, x, padding=-1),
        lambda x: F.conv2d(x, x.double()),
        lambda x: F.conv2d(x, x[:1, :1], groups=2),
        lambda x: F.conv_transpose2d(x, x, output_padding=1),
        lambda x: torch.addmv(x[0, 0, 0, :2], x[0, 0], x[0, 0, 0]),
        lambda x: torch.addbmm(x[0, 0], x[0], x[0, :1]),
    ],
)
def test_mistakes_raise_eagers_error(mistake):
    with pytest.raises(RuntimeError) as expected:
        mistake(torch.ones(2, 2, 3, 3))
    with pytest.raises(RuntimeError) as actual:
        mistake(torch.ones(2, 2, 3, 3).to("xla"))
    assert str(actual.value) == str(expected.value)


def products(make):
    return [
        (torch.mm, *make((3, 4), (4, 5))),
        (torch.bmm, *make((2, 3, 4), (2, 4, 5))),
        (partial(torch.addmm, beta=2, alpha=3), *make((3, 1), (3, 4), (4, 5))),
        (torch.addmm, *make((5,), (3, 0), (0, 5))),
        (torch.baddbmm, *make((), (2, 3, 4), (2, 4, 5))),
        (torch.baddbmm, *make((5,), (0, 3, 4), (0, 4, 5))),
        (partial(torch.addbmm, alpha=2), *make((5,), (2, 3, 4), (2, 4, 5))),
        (torch.addbmm, *make((3, 5), (0, 3, 4), (0, 4, 5))),
        (torch.mv, *make((3, 4), (4,))),
        (torch.addmv, *make((1,), (3, 4), (4,))),
        (partial(torch.addmv, beta=3), *make((3,), (3, 0), (0,))),
        (torch.dot, *make((4,), (4,))),
        (torch.vdot, *make((0,), (0,))),
    ]


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_products(dtype):
    ignored = torch.tensor([math.nan])
    without_addend = [
        (partial(torch.addmm, beta=0), ignored, *randn((3, 4), (4, 5))),
        (partial(torch.addbmm, beta=0), ignored, *randn((2, 3, 4), (2, 4, 5))),
        (partial(torch.addmv, beta=0), ignored, *randn((3, 4), (4,))),
    ]
    check(products(randn) + without_addend, dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_products_of_every_layout_and_remainder(dtype):
    cases = [(torch.addmm, *randn((37,), (rows, 21), (21, 37))) for rows in range(8, 14)]
    # Each number of vectors in the last tile, whole and in part.
    widths = 8, 16, 29, 48, 53, 64, 65, 96, 120, 128
    cases += [(torch.addmm, *randn((width,), (8 + width % 7, 9), (9, width))) for width in widths]
    cases += [
        (F.linear, *randn((600, 64), (256, 64))),
        (F.linear, *randn((70, 16), (257, 16))),
        (lambda a, b: a.T @ b[:, 64:], *randn((30, 11), (30, 128))),
        (F.linear, *randn((1700, 20), (24, 20), (24,))),
        (F.linear, *randn((40, 801), (530, 801))),
        (lambda c, a, b: torch.addmm(c, a.T, b.T), *randn((33, 1), (19, 33), (50, 19))),
        (lambda a, b: a[1:, ::2] @ b[::3, 2::2], *randn((20, 30), (45, 70))),
        (lambda a, b: a.expand(9, 17) @ b.expand(17, 21), *randn((17,), (17, 1))),
        (torch.baddbmm, *randn((3, 1, 90), (3, 100, 130), (3, 130, 90))),
        (torch.mm, *randn((16, 1), (1, 16))),
        (F.linear, *randn((2, 3, 5, 9), (11, 9), (11,))),
    ]
    check(cases, dtype)


def test_drawn_products_of_bfloat16s_that_lie_in_pairs_or_not():
    draw = random.Random(0)

    def case():
        height, width = draw.randint(8, 140), draw.randint(8, 140)
        depth = draw.choice([2, 63, 64, 512, 513, 1100])
        start, gap, turns_left, turns_right = (draw.randint(0, 1) for _ in range(4))

        def laid(x, is_turned):
            x = x.T if is_turned else x
            x = F.pad(x, (start, start + gap), value=math.nan)[:, start : start + x.size(1)]
            return x.T if is_turned else x

        def product(bias, a, b):
            return torch.addmm(bias, laid(a, turns_left), laid(b, turns_right))

        return product, *randn((width,), (height, depth), (depth, width))

    check([case() for _ in range(24)], torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8], ids=str)
def test_products_of_integers_are_exact(dtype):
    cases = products(lambda *shapes: [torch.randint(-99, 99, s, dtype=dtype) for s in shapes])
    with counting() as counts:
        actual = [x.cpu() for x in values_and_gradients(cases, lambda x: x.to("xla"))]
    torch.testing.assert_close(actual, values_and_gradients(cases, torch.clone), rtol=0, atol=0)
    assert counts["fallbacks"] == {}


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_softmax(function):
    special = torch.tensor([[0, -math.inf, 1], [-math.inf] * 3, [0, math.nan, 1], [0, math.inf, 1]])
    far_apart = torch.randn(4, 25).repeat(1, 2) * 40 - 200
    rows = [*randn((3, 1), (3, 8), (5, 21), (2, 2500)), far_apart, special]
    check([(partial(function, dim=-1), x) for x in rows])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gelu(dtype):
    special = torch.tensor([math.nan, 0.0, -0.0, 1e-30, -20, 20])
    check([(F.gelu, x) for x in (torch.linspace(-7, 7, 70001), special, *randn((), (3, 5)))], dtype)


def test_gelu_of_small_numbers_is_as_exact_as_of_large_ones():
    x = torch.logspace(-20, 1, 999)
    torch.testing.assert_close(
        F.gelu(x.to("xla")).cpu(), F.gelu(x.double()).float(), rtol=1e-6, atol=0
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_layer_norm(dtype):
    def norm(x, weight, bias):
        return F.layer_norm(x, weight.shape, weight, bias)

    sizes = (3, 5), (64, 16), (65, 64), (330, 37), (700, 200)
    check([(norm, *randn((rows, width), (width,), (width,))) for rows, width in sizes], dtype)


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_group_norm(dtype):
    def norm(groups):
        return lambda x, *affine: F.group_norm(x, groups, *affine)

    images, weight, bias = randn((3, 30, 17, 23), (30,), (30,))
    check(
        [
            (norm(5), images + 3, weight, bias),
            (norm(30), channels_last(images), weight, bias),
            (norm(1), images[:, :, ::2], weight),
            (norm(2), torch.randn(5, 6, 7)),
        ],
        dtype,
    )


def test_group_norm_keeps_channels_last():
    x = channels_last(torch.randn(2, 8, 5, 6))
    assert F.group_norm(x.to("xla"), 2).stride() == F.group_norm(x, 2).stride()


@pytest.mark.usefixtures("each_path")
def test_sums_across_rows():
    images = torch.randn(5, 24, 7, 90)
    check(
        [
            (partial(torch.sum, dim=0), torch.randn(3001, 37)),
            (partial(torch.sum, dim=1, keepdim=True), torch.randn(50, 200).T),
            (lambda x: x[:, 3:40].sum(0), torch.randn(300, 50)),
            (partial(torch.sum, dim=(0, 1)), images),
            (partial(torch.sum, dim=(0, 2)), images),
            (partial(torch.sum, dim=(0, 2, 3)), images),
            (partial(torch.sum, dim=(0, 2, 3)), channels_last(images)),
        ]
    )


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_batch_norm(dtype):
    def normalize(x, weight=None, bias=None):
        return F.batch_norm(x, None, None, weight, bias, training=True)

    def running_statistics(x):
        mean, variance = x.new_zeros(x.size(1)), x.new_ones(x.size(1))
        F.batch_norm(x, mean, variance, training=True, momentum=0.3)
        return torch.stack([mean, variance])

    images, weight, bias = randn((4, 20, 31, 29), (20,), (20,))
    check(
        [
            (normalize, images + 3, weight, bias),
            (normalize, channels_last(images), weight, bias),
            (lambda x, weight: normalize(x[:, :, ::2].mT, weight), images, weight),
            *((normalize, x) for x in randn((70, 3), (9, 1, 4), (1, 5, 7))),
            (running_statistics, images * 2 + 1),
        ],
        dtype,
    )


@pytest.mark.usefixtures("each_path")
def test_max_pool():
    images = torch.randn(3, 10, 41, 60).round()  # With ties.
    overlapping = partial(F.max_pool2d, kernel_size=3, stride=2, padding=1)
    ragged = partial(F.max_pool2d, kernel_size=(2, 4), dilation=(2, 1), ceil_mode=True)
    check([(f, x) for f in (overlapping, ragged) for x in (images, channels_last(images))])


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("kind", [torch.optim.Adam, partial(torch.optim.AdamW, maximize=True)])
@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {}], ids=str)
def test_adam(kind, options):
    start = [*randn((), (70001,)), channels_last(torch.randn(4, 3, 2, 5))]
    grads = [[torch.randn_like(x) for x in start] for _ in range(3)]

    def train(device):
        weights = [x.to(device, copy=True) for x in start]
        optimizer = kind(weights, lr=0.1, betas=(0.8, 0.99), weight_decay=0.2, **options)
        kept = [x.clone() for x in weights]  # Must not see the updates, which are in place.
        for each in grads:
            for weight, grad in zip(weights, each, strict=True):
                weight.grad = grad.to(device)
            optimizer.step()
        return [x.cpu() for x in weights + kept]

    torch.testing.assert_close(train("xla"), train("cpu"))


def test_a_graph_that_adam_has_outdated_raises():
    weight = torch.ones(3).to("xla").requires_grad_()
    loss = weight.square().sum()
    loss.backward(retain_graph=True)
    torch.optim.Adam([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
def test_a_weight_that_is_listed_twice_takes_two_steps():
    def trained(device):
        weight = torch.ones(3).to(device).requires_grad_()
        weight.square().sum().backward()
        torch.optim.Adam([weight, weight], lr=0.1).step()
        return weight.detach().cpu()

    torch.testing.assert_close(trained("xla"), trained("cpu"))


def test_a_slight_weight_decay_does_not_drift_from_eagers():
    start, *grads = torch.randn(301, 500)

    def trained(device):
        weight = start.clone().to(device)
        optimizer = torch.optim.AdamW([weight], lr=1e-4, fused=True)
        for grad in grads:
            weight.grad = grad.to(device)
            optimizer.step()
        return weight.cpu()

    torch.testing.assert_close(trained("xla"), trained("cpu"), rtol=0, atol=1e-6)


def test_a_pick_among_equal_values_is_eagers():
    def picks(x):
        return x.topk(2), x.topk(3, 0, sorted=False), x.kthvalue(4), x.median(1), x.nanmedian(0)

    x = torch.randn(9, 40).round()
    assert_same_bits(picks(x.to("xla")), picks(x))

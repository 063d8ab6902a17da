"""Convolutions, by each of the CPU's methods and as plain StableHLO."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_support import FLOATS, MARKS, ROUNDINGS, channels_last, check, randn

pytestmark = MARKS


def convolutions():
    up1, up2, up3 = F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d
    return [
        (partial(F.conv1d, stride=3, padding=4), *randn((2, 3, 11), (5, 3, 2), (5,))),
        (partial(F.conv2d, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
         *randn((3, 4, 8, 7), (6, 2, 3, 2), (6,))),
        (partial(F.conv2d, padding=1, groups=3),
         *map(channels_last, randn((2, 3, 5, 4), (6, 1, 3, 3)))),
        (partial(F.conv3d, stride=2, padding=(0, 1, 1)), *randn((1, 2, 4, 5, 6), (3, 2, 2, 3, 1))),
        (partial(up1, stride=1, dilation=3, output_padding=2), *randn((2, 3, 4), (3, 2, 3), (2,))),
        (partial(up2, stride=(2, 3), padding=(2, 0), output_padding=1, groups=2),
         *randn((2, 4, 5, 3), (4, 3, 3, 2), (6,))),
        (partial(up3, stride=2), *map(channels_last, randn((2, 2, 2, 3, 2), (2, 3, 1, 2, 3)))),
        (F.conv2d, *randn((0, 2, 4, 4), (3, 2, 3, 3), (3,))),
        (up2, *randn((0, 2, 4, 4), (2, 3, 3, 3), (3,))),
        (lambda x, w: F.conv2d(x[1:, :, ::2].mT, w.mT), *randn((3, 5, 6), (2, 2, 2, 3))),
    ]  # fmt: skip


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("dtype", ROUNDINGS, ids=str)
def test_convolutions(dtype):
    check(convolutions(), dtype)


def test_convolutions_with_many_channels():
    def both_formats(function, *shapes):
        x, weight, *bias = randn(*shapes)
        last = channels_last(x), channels_last(weight)
        return [(function, x, weight, *bias), (function, *last, *bias)]

    uneven = partial(F.conv2d, stride=(2, 3), padding=(3, 1), dilation=(2, 1), groups=2)
    upward = partial(F.conv_transpose2d, stride=(1, 2), dilation=(3, 2), padding=1, groups=2)
    check(
        both_formats(partial(F.conv2d, padding=1), (3, 48, 25, 23), (35, 48, 3, 3), (35,))
        + both_formats(uneven, (2, 26, 9, 12), (34, 13, 3, 2), (34,))
        + both_formats(partial(F.conv2d, stride=2), (2, 16, 8, 8), (32, 16, 1, 1))
        + both_formats(partial(F.conv2d, stride=2, padding=3), (2, 3, 20, 20), (16, 3, 7, 7))
        + both_formats(partial(upward, output_padding=(2, 1)), (2, 24, 4, 5), (24, 17, 2, 3), (34,))
        + both_formats(partial(F.conv1d, stride=4, padding=5), (1, 12, 2), (12, 12, 3))
        + both_formats(partial(F.conv3d, stride=(1, 2, 2)), (2, 12, 4, 5, 6), (20, 12, 2, 3, 2))
    )


def test_convolutions_keep_eagers_memory_format():
    def strides(device):
        found = []
        for image_format in torch.clone, channels_last:
            for filter_format in torch.clone, channels_last:
                x = image_format(torch.ones(2, 3, 5, 5)).to(device).requires_grad_()
                weight = filter_format(torch.ones(4, 3, 2, 2)).to(device).requires_grad_()
                y = F.conv2d(x, weight)
                found += [each.stride() for each in (y, *torch.autograd.grad(y, (x, weight), y))]
        return found

    assert strides("xla") == strides("cpu")


def drawn_convolution(draw, groups, inputs, outputs, window, sides, most_step=1):
    """`inputs` and `outputs` are the channels of one group."""
    rank, is_transposed = len(window), draw.random() < 0.25
    stride, dilation = ([draw.randint(1, most_step) for _ in window] for _ in range(2))
    image = [
        draw.randint(*sides) + (size - 1) * gap for size, gap in zip(window, dilation, strict=True)
    ]
    channels = (groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)
    x, weight, bias = randn(
        (draw.randint(2, 3), groups * inputs, *image), (*channels, *window), (groups * outputs,)
    )
    function = partial(
        getattr(F, f"conv{'_transpose' * is_transposed}{rank}d"),
        stride=stride,
        padding=[draw.randrange(size) for size in window],
        dilation=dilation,
        groups=groups,
    )
    return (
        function,
        *(draw.choice([torch.clone, channels_last])(each) for each in (x, weight)),
        bias,
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_drawn_convolutions_of_small_groups(dtype):
    draw, cases = random.Random(0), []
    for _ in range(24):
        window = [draw.choice([1, 2, 3, 3, 5, 7]) for _ in range(draw.choice([1, 2, 2, 2, 3]))]
        channels = (draw.choice([1, 1, 1, 2, 4, 7]) for _ in range(2))
        sides = 1, [70, 21, 3][len(window) - 1]
        cases.append(drawn_convolution(draw, draw.randint(4, 37), *channels, window, sides, 3))
    check(cases, dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_drawn_convolutions_of_three_by_three(dtype):
    draw = random.Random(0)
    channels = [(draw.randint(32, 83), draw.randint(32, 83)) for _ in range(8)]
    check([drawn_convolution(draw, 1, *each, (3, 3), (14, 23)) for each in channels], dtype)


def test_an_infinity_or_a_nan_reaches_what_it_does_in_eager():
    images, weight = torch.randn(2, 4, 32, 10, 10), torch.rand(32, 32, 3, 3)
    images[:, 1, 2, 4, 5] = torch.tensor([torch.inf, torch.nan])
    check([(partial(F.conv2d, padding=1), x, weight) for x in images])


def test_bfloat16_strides_that_onednn_gets_wrong():
    def case(image, filters, **options):
        x, weight = randn(image, filters)
        return partial(F.conv2d, **options), channels_last(x), weight

    cases = [
        case((2, 26, 4, 15), (1, 26, 1, 1), stride=(2, 1), dilation=(2, 1)),
        case((2, 26, 6, 15), (17, 26, 1, 1), stride=(1, 3), dilation=(2, 1)),
        case((2, 32, 12, 10), (17, 32, 1, 1), stride=2, dilation=(1, 2)),
        case((2, 2, 4, 2), (32, 1, 2, 2), stride=(1, 2), groups=2),
    ]
    check(cases, torch.bfloat16)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_drawn_convolutions_of_any_window(dtype):
    draw, cases = random.Random(0), []
    for _ in range(12):
        window = [draw.randint(1, 4) for _ in range(2)]
        channels = (draw.randint(1, 40) for _ in range(2))
        cases.append(drawn_convolution(draw, draw.randint(1, 3), *channels, window, (1, 15), 2))
    check(cases, dtype)

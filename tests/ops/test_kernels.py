"""The ops that have CPU kernels, with those and as plain StableHLO, against eager PyTorch."""

import math
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from instep._base.native import core
from support import Job, counting

pytestmark = [
    pytest.mark.usefixtures("either_way"),
    pytest.mark.usefixtures("all_on_device"),
    pytest.mark.cpu_only("it tests the CPU's kernels"),
]

# Errors are measured against the largest element of each result, in rounding steps of its dtype.
ROUNDINGS = {torch.float32: 16, torch.float64: 64, torch.bfloat16: 2, torch.float16: 2}
FLAGS = set(Path("/proc/cpuinfo").read_text().split())
# The builds of the tuned kernels that this processor can run, whoever made it.
BUILDS = [name for name, flag in (("avx512", "avx512f"), ("avx2", "avx2")) if flag in FLAGS]
TUNED = {"INSTEP_TUNED_KERNELS": "1"}


@pytest.fixture(params=["kernel", "plain"])
def each_path(request):
    previous = core.set_cpu_kernels(request.param == "kernel")
    yield
    core.set_cpu_kernels(previous)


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
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_products(dtype):
    ignored = torch.tensor([math.nan])
    without_addend = [
        (partial(torch.addmm, beta=0), ignored, *randn((3, 4), (4, 5))),
        (partial(torch.addbmm, beta=0), ignored, *randn((2, 3, 4), (2, 4, 5))),
        (partial(torch.addmv, beta=0), ignored, *randn((3, 4), (4,))),
    ]
    check(products(randn) + without_addend, dtype)


def test_products_of_every_layout_and_remainder():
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
    check(cases)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8], ids=str)
def test_products_of_integers_are_exact(dtype):
    cases = products(lambda *shapes: [torch.randint(-99, 99, s, dtype=dtype) for s in shapes])
    with counting() as counts:
        actual = [x.cpu() for x in values_and_gradients(cases, lambda x: x.to("xla"))]
    torch.testing.assert_close(actual, values_and_gradients(cases, torch.clone), rtol=0, atol=0)
    assert counts["fallbacks"] == {}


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
    cases = [(attend_with_fixed_mask, *randn((2, 2, 5, 6), (2, 2, 7, 6), (2, 2, 7, 6)), mask)]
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


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_softmax(function):
    special = torch.tensor([[0, -math.inf, 1], [-math.inf] * 3, [0, math.nan, 1], [0, math.inf, 1]])
    far_apart = torch.randn(4, 25).repeat(1, 2) * 40 - 200
    rows = [*randn((3, 1), (3, 8), (5, 21), (2, 2500)), far_apart, special]
    check([(partial(function, dim=-1), x) for x in rows])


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


def test_gelu():
    special = torch.tensor([math.nan, 0.0, -0.0, 1e-30, -20, 20])
    check([(F.gelu, x) for x in (torch.linspace(-7, 7, 70001), special, *randn((), (3, 5)))])


def test_gelu_of_small_numbers_is_as_exact_as_of_large_ones():
    x = torch.logspace(-20, 1, 999)
    torch.testing.assert_close(
        F.gelu(x.to("xla")).cpu(), F.gelu(x.double()).float(), rtol=1e-6, atol=0
    )


def test_layer_norm():
    def norm(x, weight, bias):
        return F.layer_norm(x, weight.shape, weight, bias)

    sizes = (3, 5), (64, 16), (65, 64), (330, 37), (700, 200)
    check([(norm, *randn((rows, width), (width,), (width,))) for rows, width in sizes])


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
def test_batch_norm():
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
        ]
    )


@pytest.mark.usefixtures("each_path")
def test_max_pool():
    images = torch.randn(3, 10, 41, 60).round()  # With ties.
    overlapping = partial(F.max_pool2d, kernel_size=3, stride=2, padding=1)
    ragged = partial(F.max_pool2d, kernel_size=(2, 4), dilation=(2, 1), ceil_mode=True)
    check([(f, x) for f in (overlapping, ragged) for x in (images, channels_last(images))])


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("kind", [torch.optim.Adam, partial(torch.optim.AdamW, maximize=True)])
def test_fused_adam(kind):
    start = [*randn((), (70001,)), channels_last(torch.randn(4, 3, 2, 5))]
    grads = [[torch.randn_like(x) for x in start] for _ in range(3)]

    def train(device):
        weights = [x.to(device, copy=True) for x in start]
        optimizer = kind(weights, lr=0.1, betas=(0.8, 0.99), weight_decay=0.2, fused=True)
        kept = [x.clone() for x in weights]  # Must not see the updates, which are in place.
        for each in grads:
            for weight, grad in zip(weights, each, strict=True):
                weight.grad = grad.to(device)
            optimizer.step()
        return [x.cpu() for x in weights + kept]

    torch.testing.assert_close(train("xla"), train("cpu"))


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


SAME_BITS = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import torch, torch.nn.functional as F, instep

torch.manual_seed(0)
shapes = (3, 16, 41, 45), (24, 16, 3, 3), (70, 45), (70,)
x, filters, weight, bias = inputs = [torch.randn(s).to("xla").requires_grad_() for s in shapes]
y = F.batch_norm(F.conv2d(x, filters, padding=1), None, None, training=True)
y = F.gelu(F.linear(F.scaled_dot_product_attention(y, y, y), weight, bias)).log_softmax(-1)
y.backward(y.detach())
torch.optim.AdamW(inputs, fused=True).step()
results = [y, *inputs, *(each.grad for each in inputs)]
print(hashlib.sha256(b"".join(r.detach().cpu().numpy().tobytes() for r in results)).hexdigest())
"""


def test_results_do_not_depend_on_the_number_of_cores():
    one, two = (Job(sys.executable, "-c", SAME_BITS, n, env=TUNED).succeed().stdout for n in (1, 2))
    assert one == two


@pytest.mark.parametrize("capability", [*BUILDS, "default"])
def test_the_kernels_of_each_instruction_set(capability):
    chosen = "(products or attention or softmax or gelu or channels) and not plain"
    command = sys.executable, "-m", "pytest", __file__, "-p", "no:cacheprovider", "-k", chosen
    Job(*command, env=TUNED | {"ATEN_CPU_CAPABILITY": capability}).succeed()

"""Each lowering, forward and backward, against eager PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F

import instep
from instep._base.native import core
from support import counting

pytestmark = pytest.mark.usefixtures("all_on_device", "either_way")


def on(x, values, dtype=None):
    return torch.tensor(values, dtype=dtype).to(x.device)


def heads(x, count=2):
    return x.reshape(1, -1, count, 3).transpose(1, 2)


def attend(x, y, **options):
    return F.scaled_dot_product_attention(heads(x), heads(y), heads(x * y), **options)


# Functions of two [4, 6] tensors. Each family is one program.
FLOAT_FAMILIES = {
    "arithmetic": lambda x, y: [
        x + y, torch.add(x, y[0], alpha=0.3), x - 2, 2 - x, x * y, x * 1.7, x / (y.abs() + 1),
        x / math.sqrt(96), -x, x.sign(), torch.addcmul(x, x, y, value=0.1), torch.lerp(x, y, 0.9),
        torch.addcdiv(x, y, x.abs() + 1, value=-2), torch.maximum(x, y), torch.minimum(x, y),
        x.clamp(-0.5, 0.5), x.clamp(max=y), x.clamp_min(0.25), x.floor(), x.ceil(), x.round(),
        x.trunc(), x * torch.tensor(3.0), x + on(x, [1, 2, 3, 4, 5, 6]),
    ],
    "powers": lambda x, y: [
        *((x.abs() + 1) ** p for p in (0, 1, 2, 3.0, 4, 0.5, -0.5, -1, -2, 1.3)),
        2**x, (x.abs() + 1) ** y,
    ],
    "functions": lambda x, y: [
        *(f(x) for f in (torch.exp, torch.expm1, torch.sin, torch.cos, torch.erf)),
        *(f(y.abs() + 0.5) for f in (torch.log, torch.log2, torch.log10, torch.log1p, torch.sqrt)),
        (y.abs() + 0.5).rsqrt(), (y.abs() + 0.5).reciprocal(),
    ],
    "activations": lambda x, y: [
        F.relu(x), x.tanh(), x.sigmoid(), F.silu(y), F.gelu(y), F.gelu(y, approximate="tanh"),
    ],
    "selection": lambda x, y: [
        torch.where(x > y, x, y), x.masked_fill(y <= 0, 2.5), x.masked_fill(y >= 0, y.data[0, 0]),
        x.tril(), x.triu(1), torch.cat([x, y[:, :2], x[:, :0]], 1), torch.stack([x, y], -1),
        F.pad(x, (1, -2, 0, 1), value=3.0), x.isnan(), x == y, x != 0,
    ],
    "reductions": lambda x, y: [
        x.sum(), x.sum(0), x.sum((0, -1), keepdim=True), x.mean(), y.mean(1, keepdim=True),
        x.amax(1), x.amin(0), y.data.max(), y.data.min(), x[0, 0].sum(0), x[:0].sum(0),
        F.normalize(x), x.round().argmax(1), y.argmin(0, keepdim=True), x.argmax(),
        y.data.log().argmax(-1),
        *(torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, 3, math.inf)),
    ],
    "products": lambda x, y: [
        x @ y.T, x.T @ y, F.linear(x, y, y[:, 0]), x[:, ::2] @ y[1:, 1:5], x @ y[0], x[0] @ y[1],
        torch.addmm(y[:, :4], x, y.T, beta=0.5, alpha=2), x.view(2, 2, 6) @ y.view(2, 6, 2),
        torch.baddbmm(y[0, :2], x.view(2, 2, 6), y.view(2, 6, 2)), x[:, :0] @ y[:0],
    ],
    "norms": lambda x, y: [
        x.softmax(-1), x.softmax(0), x.log_softmax(1), x.T.log_softmax(0), F.layer_norm(x, [6]),
        F.layer_norm(x, [6], y[0], y[1]), F.layer_norm(x.T, [4], y[:, 0]),
        F.layer_norm(x.view(2, 2, 6), [2, 6], y[:2], y[2:]),
    ],
    "losses": lambda x, y: [
        *(F.cross_entropy(x, on(x, [1, -100, 5, 0]), reduction=r) for r in ("mean", "sum", "none")),
        F.cross_entropy(x, on(x, [1, 2, 2, 0]), y[0].detach().abs(), ignore_index=0),
        F.nll_loss(x[0], on(x, 3)),
        *(F.mse_loss(x, y, reduction=r) for r in ("mean", "sum", "none")),
    ],
    "lookups": lambda x, y: [
        F.embedding(on(x, [[0, 3], [3, 1]]), x), F.embedding(on(x, [2, 1, 2]), y, padding_idx=1),
        x.index_select(1, on(x, [5, 0])), x[on(x, [-1, 0]), on(x, [[2], [3]])],
        y.view(2, 3, 4)[:, torch.tensor([2, 0])], y.view(2, 3, 4)[on(x, [1]), :, on(x, [2, 0])],
        torch._weight_norm(x, y[:, :1].contiguous()),
    ],
    "attention": lambda x, y: [
        attend(x, y), attend(x, y, is_causal=True, scale=0.3),
        attend(x, y, attn_mask=on(x, [[True, False, True, True]] * 3 + [[False] * 4])),
        attend(x, y, attn_mask=y.detach()[:, :4]),
        F.scaled_dot_product_attention(heads(x, 4), heads(y), heads(x), enable_gqa=True),
        F.scaled_dot_product_attention(x, y, x),
    ],
}  # fmt: skip

USE_KERNELS = ("products", "norms", "lookups", "attention")
# bfloat16 has 8 bits, and these results are of order 1 to 10 after a few roundings.
TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-10, torch.bfloat16: 4e-2}


def values_and_gradients(family, x, y):
    x, y = x.requires_grad_(), y.requires_grad_()
    outputs = family(x, y)
    results = [output.detach() for output in outputs]
    for output in filter(lambda output: output.requires_grad, outputs):
        cotangent = torch.linspace(-1, 2, output.numel()).view(output.shape).to(output)
        grads = torch.autograd.grad(output, (x, y), cotangent, retain_graph=True, allow_unused=True)
        results += [grad for grad in grads if grad is not None]
    return results


def check_family(family, dtype):
    x, y = torch.randn(2, 4, 6, dtype=dtype)
    with counting() as counts:
        actual = [each.cpu() for each in values_and_gradients(family, x.to("xla"), y.to("xla"))]
    expected = values_and_gradients(family, x.clone(), y.clone())
    torch.testing.assert_close(actual, expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])
    assert counts["fallbacks"] == {}
    assert counts["executions"] == 1


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", FLOAT_FAMILIES)
def test_float_ops_match_eager(name, dtype):
    check_family(FLOAT_FAMILIES[name], dtype)


@pytest.mark.parametrize("name", USE_KERNELS)
def test_plain_stablehlo_matches_eager(name):
    previous = core.set_cpu_kernels(False)
    try:
        check_family(FLOAT_FAMILIES[name], torch.float32)
    finally:
        core.set_cpu_kernels(previous)


def test_kernels_that_split_among_threads_match_eager():
    def family(x, y):
        rows = F.layer_norm(x, [384], y[0], y[1])
        table = F.embedding(on(x, list(range(299, 0, -2))), y)
        parts = rows.view(3, 100, 4, 96).transpose(1, 2)
        attended = F.scaled_dot_product_attention(parts, parts, parts, is_causal=True)
        return [F.linear(rows, y, y[:, 0]).log_softmax(-1) / 50, x[:40] @ y.T, table, attended]

    x, y = torch.randn(2, 300, 384) / 8
    actual = values_and_gradients(family, x.to("xla"), y.to("xla"))
    expected = values_and_gradients(family, x.clone(), y.clone())
    torch.testing.assert_close([each.cpu() for each in actual], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8], ids=str)
def test_integer_ops_are_exact(dtype):
    def family(x, y):
        a, b = x > 2, y < 5
        return [
            x + y, x - 3, x * y, x / y, x**2, x & y, x | 1, x ^ y, ~x, x.sum(), x.amax(0), x * 0.5,
            x.clamp(2, 5), x @ y.T, a & b, a + b, ~a, a.logical_xor(y), a.sum(1), a.any(), x.all(0),
            x.bool(), x.double(), torch.arange(3, 20, 4, device=x.device), x.long() + 2**40,
            torch.arange(0, 1, 0.1, device=x.device), torch.full((2,), 7, device=x.device),
        ]  # fmt: skip

    x, y = torch.randint(1, 9, (2, 4, 6), dtype=dtype)
    with counting() as counts:
        actual = [each.cpu() for each in family(x.to("xla"), y.to("xla"))]
    torch.testing.assert_close(actual, family(x, y), rtol=0, atol=0)
    assert counts["fallbacks"] == {}


@pytest.mark.filterwarnings("ignore:torch.cholesky is deprecated")
def test_edge_cases_are_exact():
    def family(x):
        powers = on(x, [2.0**i for i in range(-40, 40)])
        image = x.view(1, 1, 4, 6)
        F.channel_shuffle(image, 1).zero_()
        return [
            x, powers.log2(), powers.double().log2(), on(x, [1e3, 1e15], torch.float64).log10(),
            *(F.interpolate(image, scale_factor=factor) for factor in (1.1, 2.1)),
            F.interpolate(image, scale_factor=1.1, mode="bilinear", antialias=True),
            torch.arange(2**60, 2**60 + 3, device=x.device), (x * 0 // -3).signbit(),
            F.threshold(on(x, [0.1], torch.bfloat16), 0.1, 7),
            on(x, [3, -1, 2]) ** on(x, [70, -3, -1]),
            on(x, [math.inf, -math.inf, math.nan]).nan_to_num(1, math.nan, math.nan).isnan(),
            torch.cholesky(torch.eye(2, device=x.device) * 4), *x.repeat(1, 800).topk(5),
            torch.isin(on(x, range(0, 4000, 3)), on(x, range(0, 4000, 2))),
        ]  # fmt: skip

    x = torch.randn(4, 6)
    with counting() as counts:
        actual = [each.cpu() for each in family(x.to("xla"))]
    torch.testing.assert_close(actual, family(x), rtol=0, atol=0)
    assert counts["fallbacks"] == {}


def test_the_bounds_of_a_draw_are_inputs():
    def draw(bound):
        x = torch.empty(99, device="xla").uniform_(-bound, bound)
        return torch.cat([x, torch.randint(-bound, bound, (99,), device="xla")]).cpu()

    draw(2)
    with counting() as counts:
        for bound in (3, 50, 1000):
            assert bound / 2 < draw(bound).abs().max() <= bound
    assert counts["compilations"] == 0


def test_a_divisor_is_not_rounded_to_bfloat16():
    x = torch.randn(1000, dtype=torch.bfloat16)
    assert torch.equal((x.to("xla") / math.sqrt(96)).cpu(), x / math.sqrt(96))


def test_separate_ops_round_separately():
    a, b, c = torch.randn(3, 1000)
    actual = (a.to("xla") * b.to("xla") - c.to("xla")) / 3 / b.to("xla")
    assert torch.equal(actual.cpu(), (a * b - c) / 3 / b)


def test_autocast_follows_the_cpus_rules():
    def family(x, y):
        with torch.autocast(x.device.type, torch.bfloat16):
            narrow = F.linear(x, y)
            return [narrow, torch.cat([narrow, x], 1), F.mse_loss(narrow, narrow.T), attend(x, y)]

    x, y = torch.randn(2, 4, 6)
    actual = [each.cpu() for each in values_and_gradients(family, x.to("xla"), y.to("xla"))]
    tolerance = TOLERANCES[torch.bfloat16]
    expected = values_and_gradients(family, x.clone(), y.clone())
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def test_results_have_eagers_strides():
    def family(x):
        last = x.contiguous(memory_format=torch.channels_last)
        turned = x.transpose(0, 3)
        return [last + 1, x + last, turned.exp(), turned.double(), turned[::2].clone(), last.cpu()]

    x = torch.randn(2, 3, 4, 5)
    assert [y.stride() for y in family(x.to("xla"))] == [y.stride() for y in family(x)]


def test_in_place_and_out_forms():
    def family(x):
        resized, wide = x.new_empty(0), x.new_zeros(4, 12, dtype=torch.float64)
        torch.mm(x, x.T, out=resized)
        torch.add(x, 1, out=wide[:, ::2])
        return [resized, wide, x.clone().mul_(2).addcmul_(x, x).clamp_(max=1).gt_(0)]

    x = torch.randn(4, 6)
    with counting() as counts:
        torch.testing.assert_close([y.cpu() for y in family(x.to("xla"))], family(x))
    assert counts["fallbacks"] == {}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + x[:, :4],
        lambda x: x @ x,
        lambda x: x @ x.T.double(),
        lambda x: x.sum(2),
        lambda x: x.long().add_(0.5),
        lambda x: x[0].add_(x.clone()),
        lambda x: x[0].expand(4, 6).add_(1),
        lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]),
        lambda x: x.bool() - x.bool(),
        lambda x: x.long().mean(),
        lambda x: torch.cat([x, x.T]),
        lambda x: F.layer_norm(x, [5]),
        lambda x: F.embedding(x, x),
        lambda x: x.copy_(x.clone().T),
        lambda x: x.T.view(-1),
        lambda x: x.byte().clamp(max=300),
        lambda x: x.char().fill_(300),
        lambda x: x.half().masked_fill(x > 0, -1e9),
        lambda x: x.bernoulli_(2.0),
        lambda x: x.normal_(0, -1),
        lambda x: x.bernoulli_(math.nan),
        lambda x: x.uniform_(0, math.inf),
        lambda x: x.int().masked_fill(x > 0, -math.inf),
        lambda x: x.long().fill_(1e30),
        lambda x: x[0].trace(),
    ],
)
def test_mistakes_raise_eagers_error_at_once(mistake):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        mistake(torch.ones(4, 6))
    with pytest.raises(expected.type) as actual:
        mistake(torch.ones(4, 6).to("xla"))
    assert str(actual.value) == str(expected.value)


def test_a_spread_does_not_overflow_before_its_result_does():
    x = torch.randn(4, 64) * torch.tensor([[1.0], [1e15], [1e19], [5e37]])
    for spread in torch.std_mean, torch.var_mean:
        torch.testing.assert_close(
            spread(x.to("xla"), 1), spread(x, 1), check_device=False, rtol=1e-5, atol=0
        )


def test_tensors_on_two_devices_are_refused():
    with pytest.raises(RuntimeError, match=r"same device.*xla:0 and cpu"):
        torch.ones(3, device="xla") + torch.ones(3)


@pytest.mark.parametrize(
    ("lookup", "message"),
    [
        (
            lambda x: F.embedding(on(x, [1.0, 4]).mul(1).long(), x),
            "index 4 is out of range .* size 4",
        ),
        (lambda x: x[(x[0] * -5).long()], "index -5 is out of range"),
        (lambda x: F.cross_entropy(x, (x[:, 0] * 6).long()), "index 6 is not a label among 6"),
    ],
)
def test_an_index_that_the_device_computed_raises_at_the_next_read(lookup, message):
    weights = torch.ones(4, 6, device="xla")
    with pytest.raises(IndexError, match=rf"test_ops.py:\d+: {message}"):
        lookup(weights).cpu()
    assert weights.sum().item() == 24


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.long() // (x.long() - 1), "ZeroDivisionError"),
        (lambda x: F.binary_cross_entropy(x + 1, x), "input should be between 0 and 1"),
        (lambda x: F.embedding_bag(on(x, [0, 1, 2]), x, on(x, [0, 3, 1])), "never fall"),
        (lambda x: torch.special.legendre_polynomial_p(x, 1e12), "at most 100000"),
        (lambda x: torch.multinomial(x - 1, 1), "not all zero"),
        pytest.param(
            lambda x: torch.linalg.svdvals(x / 0 * 0),
            "cannot take these values",
            marks=pytest.mark.cpu_only("elsewhere it falls back"),
        ),
    ],
)
def test_values_that_eager_refuses_raise_at_the_next_read(mistake, message):
    weights = torch.ones(4, 6, device="xla")
    with pytest.raises(RuntimeError, match=rf"test_ops.py:\d+: .*{message}"):
        mistake(weights).cpu()
    assert weights.sum().item() == 24


def test_a_masked_write_is_one_program_for_any_number_of_true_elements():
    def step(x, threshold):
        y = x.clone().requires_grad_()
        z = y * 2
        z[z > threshold] = 0.0
        z[:, z[0] < 0] = z.new_ones(())
        z.sum().backward()
        return torch.stack([z.detach(), y.grad]).cpu()

    x = torch.randn(4, 6)
    step(x.to("xla"), 0.1)
    with counting() as counts:
        for threshold in (-1.0, 0.5, 9.0):
            assert torch.equal(step(x.to("xla"), threshold), step(x, threshold))
    assert (counts["compilations"], counts["executions"], counts["fallbacks"]) == (0, 3, {})


def test_batch_norm_in_eval_mode_leaves_its_statistics_alone():
    def family(x, y):
        mean, variance = y[2].detach().clone(), y[3].detach().exp()
        return [F.batch_norm(x, mean, variance, y[0], y[1], training=False), mean, variance]

    check_family(family, torch.float32)


def test_a_sparse_embedding_says_what_to_change():
    with pytest.raises(NotImplementedError, match="sparse=False"):
        torch.nn.Embedding(4, 2, sparse=True).to("xla")(torch.tensor([1], device=instep.device()))


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("how", ["sum", "amax", "mean"])
def test_an_expanded_index_picks_whole_slices(dim, how):
    def results(device):
        x = torch.arange(60.0).sin().view(3, 4, 5).to(device).requires_grad_()
        index = torch.tensor([[[2, 0, 2, 1, 0, 2]]]).to(device).movedim(2, dim)
        index = index.expand([6 if each == dim else size for each, size in enumerate(x.shape)])
        y = x.scatter_reduce(dim, index, x.gather(dim, index).square(), how, include_self=False)
        return [each.cpu() for each in (y, *torch.autograd.grad(y, x, x.detach()))]

    torch.testing.assert_close(results("xla"), results("cpu"))


def test_selections_from_large_tensors():
    def results(x):
        picks = [x.median(), x.nanmedian(), *x.median(0, True), *x.kthvalue(7), *x.topk(3, 0)]
        return [y.cpu() for y in (*picks, torch.bucketize(x, x[0].sort().values, right=True))]

    x = torch.randperm(20_000).float().view(100, 200)
    torch.testing.assert_close(results(x.to("xla")), results(x))


def test_integers_are_counted_in_bins_as_floats_are():
    x = torch.randint(-3, 14, (5, 40), dtype=torch.int32)
    for bins, low, high in (8, 0, 7), (3, -1, 11):
        counted = x.to("xla").histc(bins, low, high).cpu()
        torch.testing.assert_close(counted, x.float().histc(bins, low, high).int())

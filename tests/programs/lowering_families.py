"""Records a program for each file of src/instep/lower/ops, with gradients where there are any."""

import torch
import torch.nn.functional as F

import instep
from instep._base.native import core

# A gradient that nobody holds is not computed.
leaves = []


def floats(*shape, dtype=torch.float32):
    leaves.append(torch.rand(shape).to("xla", dtype).requires_grad_())
    return leaves[-1]


def integers(*shape):
    return torch.randint(4, shape).to("xla")


def activation():
    x = floats(4, 6)
    functions = F.relu, F.gelu, F.silu, F.elu, F.softplus, F.mish, F.hardswish, F.logsigmoid, F.glu
    return [function(x) for function in functions]


def advanced_index():
    x, i = floats(4, 6), integers(3)
    return (
        x[i, i],
        x.index_put((i,), x[0], accumulate=True),
        x.index_put((x > 0.5,), x[0, 0].detach()),
    )


def alignment():
    return [F.ctc_loss(floats(6, 2, 5).log_softmax(2), integers(2, 3) + 1, [6, 5], [3, 2])]


def arithmetic():
    x, n = floats(6), integers(6)
    wide = x.detach().double()
    return x.lerp(x**3, 0.3).clamp(0, 0.5), x.copysign(wide), n**n - 2 * n, wide.nextafter(-wide)


def attention():
    query, key = floats(2, 4, 5, 8, dtype=torch.bfloat16), floats(2, 2, 5, 8, dtype=torch.bfloat16)
    return [F.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)]


def channel_norm():
    x, weight = floats(2, 4, 3, 3), floats(4)
    statistics = [floats(4).detach() for _ in range(2)]
    return F.batch_norm(x, *statistics, weight, training=True), F.group_norm(x, 2, weight)


def cholesky():
    x = floats(2, 3, 3)
    return *torch.linalg.cholesky_ex(x), torch.cholesky_solve(x, x)


def convolution():
    x, weight = floats(2, 4, 6, 6), floats(4, 2, 3, 2)
    return F.conv2d(x, weight, floats(4), 2, 1, groups=2), F.conv_transpose2d(x, weight, stride=2)


def cross_entropy():
    return [F.cross_entropy(floats(64, 4096), integers(64))]


def cumulative():
    x = floats(3, 5)
    return x.cumsum(1), x.detach().cumprod(0), *x.cummax(1), integers(5).cumsum(0)


def distance():
    return torch.cdist(floats(3, 4), floats(5, 4), 3), F.pdist(floats(5, 4))


def division():
    x, n = floats(6), integers(6)
    return x / 3, x % 0.3, x.round(decimals=1), n // 2, n.gcd(n + 2)


def elimination():
    x = floats(2, 3, 3)
    return torch.linalg.solve_ex(x, x)[0], torch.linalg.slogdet(x)[1]


def embedding():
    table, ids = floats(4, 6), integers(2, 3)
    return F.embedding(ids, table, padding_idx=0), F.embedding_bag(ids, table, mode="max")


def fill():
    with torch.device("xla"):
        return torch.eye(3), torch.linspace(0, 1, 5), torch.arange(0, 1, 0.3), torch.full((2,), 7)


def fourier():
    return [torch.fft.irfft(torch.fft.rfft(floats(3, 10)) * 1j)]


def functions():
    x = floats(6)
    return x.exp().log1p().rsqrt(), x.sin().atan2(x.tan()), x.erfinv().erf(), x.lgamma(), x.i0()


def grad_scaler():
    grad, found, scale = (floats(1).detach() for _ in range(3))
    torch._amp_foreach_non_finite_check_and_unscale_([grad], found, scale)
    return grad, torch._amp_update_scale_(scale, integers(1).int(), found, 2, 0.5, 10)


def grid_sample():
    return [F.grid_sample(floats(2, 3, 5, 5), floats(2, 4, 4, 2), align_corners=False)]


def grouped_product():
    return [torch._grouped_mm(floats(40, 8), floats(3, 8, 16), integers(3).cumsum(0).int())]


def histogram():
    return [torch.histc(integers(9), 4, 0, 3)]


def householder():
    return torch.linalg.qr(floats(4, 3))


def index():
    x, i = floats(4, 6), integers(3)
    repeated = torch.repeat_interleave(i, output_size=5)
    return x.index_select(1, i), x.gather(0, integers(2, 6)), repeated, i.nonzero_static(size=2)


def library():
    return [torch.special.bessel_j0(floats(6).detach())]


def logic():
    x, n = floats(6), integers(6)
    return torch.where(x.isnan() | (x > 0.5), x, 0), x.masked_fill(n == 1, 2), (n << 3) ^ ~n


def loss():
    x, labels = floats(3, 4), integers(3)
    pair = x, floats(3, 4).detach()
    by_class = F.cross_entropy(x, labels, floats(4).detach()), F.multi_margin_loss(x, labels)
    return *by_class, F.mse_loss(*pair), F.huber_loss(*pair), F.binary_cross_entropy(*pair)


def matmul():
    x, batch, n = floats(4, 4), floats(2, 4, 4, dtype=torch.bfloat16), integers(4, 4)
    return F.linear(x, x, floats(4)), batch @ batch, n @ n


def norm():
    return [F.layer_norm(floats(3, 6), (6,), floats(6), floats(6))]


def optimizer():
    weights = [floats(6) for _ in range(3)]
    kinds = torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad
    for kind, weight in zip(kinds, weights, strict=True):
        weight.grad = floats(6).detach()
        kind([weight], lr=0.1, fused=True).step()
    return []


def order():
    x = floats(3, 8)
    return *x.sort(), *x.topk(2), *x.median(0), torch.searchsorted(integers(5), integers(3))


def polynomial():
    return [torch.special.legendre_polynomial_p(floats(6).detach(), integers(6))]


def pool():
    x = floats(2, 3, 6, 6)
    return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2, ceil_mode=True), F.adaptive_max_pool2d(x, 4)


def random():
    x = floats(2, 6)
    shuffled = torch.randperm(5, device="xla")
    return (
        F.dropout(x),
        torch.randn_like(x),
        shuffled.clone().random_(9),
        x.multinomial(1),
        shuffled,
    )


def recurrence():
    return [torch.nn.LSTM(3, 4).to("xla")(floats(2, 2, 3))[0]]


def reduce():
    x = floats(3, 8)
    return x.sum(0), x.var(1), *x.max(1), x.argmin(), x.norm(), (x > 0).all(), integers(4).prod()


def resample():
    x = floats(1, 2, 4, 4)
    larger = [F.interpolate(x, (6, 7), mode=mode) for mode in ("nearest", "bilinear")]
    return *larger, F.adaptive_avg_pool2d(x, 3), F.pad(x, (1, 2, 0, 1), "reflect")


def scatter():
    x, i = floats(4, 6), integers(4, 6)
    return x.scatter_add(0, i, x), x.index_add(0, i[:, 0], x), x.masked_scatter(i > 1, x)


def shape():
    x = floats(4, 6)
    reinterpreted = x.detach().view(torch.uint8)[:, 1::3] + 1
    return torch.cat([x, x.flip(0)]).roll(1, 1).tril(), F.pad(x, (1, -1)), reinterpreted


def softmax():
    x = floats(3, 8)
    return x.softmax(1), x.log_softmax(0)


def weight_norm():
    return [torch._weight_norm(floats(4, 6), floats(4, 1), 0)]


FAMILIES = (
    activation, advanced_index, alignment, arithmetic, attention, channel_norm, cholesky,
    convolution, cross_entropy, cumulative, distance, division, elimination, embedding, fill,
    fourier, functions, grad_scaler, grid_sample, grouped_product, histogram, householder, index,
    library, logic, loss, matmul, norm, optimizer, order, polynomial, pool, random, recurrence,
    reduce, resample, scatter, shape, softmax, weight_norm,
)  # fmt: skip

if __name__ == "__main__":
    core.set_host_bytes(-1)  # Small integer ops would run on the host.
    for family in FAMILIES:
        results = family()
        if outputs := [y for y in results if y.requires_grad]:
            torch.autograd.backward(outputs, [y.detach() for y in outputs])
        instep.sync()

"""Complex arithmetic, and the formulas of ops for which the CPU platform calls a kernel."""

import sys

import pytest
import torch
import torch.nn.functional as F

from support import ROOT, Job, counting

pytestmark = pytest.mark.usefixtures("each_path")


def assert_as_in_eager(function, *operands):
    def outcome(device):
        given = [x.to(device, copy=True) for x in operands]
        leaves = [x.requires_grad_() for x in given if x.is_floating_point() or x.is_complex()]
        result = function(*given)
        torch.manual_seed(0)
        grads = torch.autograd.grad(
            result,
            leaves,
            torch.randn(result.shape, dtype=result.dtype).to(device),
            allow_unused=True,
        )
        return [x.detach().cpu().resolve_conj() for x in (result, *grads) if x is not None]

    with counting() as counts:
        actual = outcome("xla")
    torch.testing.assert_close(actual, outcome("cpu"), rtol=1e-4, atol=1e-4, equal_nan=True)
    assert counts["fallbacks"] == {}


COMPLEX = {
    "arithmetic": lambda a, b, x: (a * b - a / b + 2j * a.conj()) * x - 1,
    "in place": lambda a, b, x: a.clone().mul_(b).add_(x, alpha=3).div_(2),
    "polar": lambda a, b, x: torch.polar(a.abs(), b.angle()) + torch.complex(x, x * x).exp(),
    "parts": lambda a, b, x: a.conj().imag * b.real + a.log().imag,
    "products": lambda a, b, x: a @ b.mH + (a[None] @ b.mT[None])[0],
    "moving": lambda a, b, x: torch.cat([a.flip(0), b.roll(1, 1)])[1:, ::2].sum(0) + a.mean(),
    "choosing": lambda a, b, x: torch.where(x > 0, a, -b),
    "rotary positions": lambda a, b, x: torch.view_as_real(
        torch.view_as_complex(x.view(3, 2)) * a[:, :3]
    ),
    "convolution": lambda a, b, x: torch.fft.irfft(torch.fft.rfft(x, 11) * a, 11),
    "spectrum": lambda a, b, x: torch.fft.ifft2(torch.fft.fft2(a, norm="ortho") * b).real,
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_numbers_stay_on_the_device(name):
    assert_as_in_eager(COMPLEX[name], *torch.randn(2, 4, 6, dtype=torch.cfloat), torch.randn(6))


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_loss_with_repeats_empty_targets_and_impossible_ones(zero_infinity):
    targets = torch.tensor([[1, 1, 2, 2], [3, 1, 0, 0], [0, 0, 0, 0], [2, 2, 2, 0]])
    for given in targets, targets[targets > 0]:

        def loss(x, labels):
            return F.ctc_loss(
                x.log_softmax(2), labels, [9, 4, 3, 4], [4, 2, 0, 3], 0, "none", zero_infinity
            )

        assert_as_in_eager(loss, torch.randn(9, 4, 5), given)


def test_a_factorization_that_fails_raises_eagers_error():
    def error_of(function, x):
        with pytest.raises(torch.linalg.LinAlgError) as raised:
            function(x).cpu()
        return str(raised.value)

    x = torch.stack([torch.eye(3), torch.tensor([1.0, 0, 1]).diag()])
    for function in torch.linalg.cholesky, torch.linalg.inv:
        assert error_of(function, x.to("xla")) == error_of(function, x)


@pytest.mark.cpu_only("other platforms run the whole slice of the database in this way")
@pytest.mark.parametrize("each_path", ["plain"], indirect=True)
def test_the_databases_entries_for_these_formulas(each_path):
    names = "fft.(rfftn|irfft2|hfft) .*grid_sample cdist .*pdist .*cholesky.* .*triangular.* histc"
    names += " linalg.(det|slogdet|solve|inv|lu.*|qr) ormqr i0 special.(erfcx|log_ndtr)"
    options = "--plain", "--samples", 3, "--checks", "float32"
    job = Job(sys.executable, ROOT / "tests/opinfo.py", *options, *names.split()).succeed(400)
    assert job.stdout.splitlines()[-1].endswith("| 100.0% | 100.0% |")


def extremes(z):
    inf = float("inf")
    values = [0, inf, 90, 89 + 1.5j, complex(-inf, inf), 1 + 1e-4j, 1e30 + 2e30j, 3e-30j]
    return torch.tensor(values, dtype=z.dtype).to(z.device)


CORNERS = {
    "joined to integers": lambda z: torch.cat([z, torch.ones_like(z, dtype=torch.long)]),
    "chosen beside integers": lambda z: torch.where(z.real > 0, z, torch.tensor(1)),
    "summed as reals": lambda z: z.sum(dtype=torch.float64),
    "transposed": lambda z: (z.t() * 2 / (z.t() + 3)).exp().neg(),
    "permuted": lambda z: z[:, :, None].repeat(1, 1, 4).permute(1, 2, 0).conj_physical() - 1j,
    "over extremes": lambda z: z[0, 0] / extremes(z)[[0, 1, 2, 3, 5, 6, 7]],
    "exp of extremes": lambda z: extremes(z)[:6].exp(),
    "log of extremes": lambda z: extremes(z).log(),
}
REFUSED = {
    "filled with a vector": lambda z: z.fill_(z[0].clone()),
    "filled past its range": lambda z: z.fill_(1e300),
    "made real in place": lambda z: z.abs_(),
    "less bools": lambda z: z - (z.real > 0),
    "overlapping": lambda z: z.view(-1)[1:].add_(z.view(-1)[:-1]),
    "widened by out": lambda z: torch.complex(z.real, z.imag, out=z.to(torch.complex128)),
}


def complex_matrix(device):
    return torch.randn(2, 3, dtype=torch.complex64, generator=torch.manual_seed(0)).to(device)


@pytest.mark.parametrize("function", CORNERS.values(), ids=CORNERS)
def test_complex_corners_have_eagers_values_and_strides(function):
    actual, expected = (function(complex_matrix(device)) for device in ("xla", "cpu"))
    assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
    parts = [torch.view_as_real(x.cpu().to(torch.complex128)) for x in (actual, expected)]
    torch.testing.assert_close(*parts, rtol=1e-4, atol=0, equal_nan=True)


@pytest.mark.parametrize("function", REFUSED.values(), ids=REFUSED)
@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_what_eager_refuses_of_complex_numbers_is_refused(function, device):
    with pytest.raises(RuntimeError):
        function(complex_matrix(device))

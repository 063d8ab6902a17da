import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import instep
from instep._base.native import core
from support import counting


def draw():
    return F.dropout(torch.ones(1000, device="xla"), 0.3).cpu()


def test_a_seed_repeats_dropout_and_another_does_not():
    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    assert torch.equal(draw(), first)
    state = torch.xla.get_rng_state()
    assert torch.equal(draw(), second)
    torch.xla.set_rng_state(state)
    assert torch.equal(draw(), second)
    torch.manual_seed(2)
    assert not torch.equal(draw(), first)
    assert not torch.equal(first, second)


def test_a_generator_has_its_own_stream():
    generator = torch.Generator("xla").manual_seed(5)
    first = torch.rand(9, device="xla", generator=generator).cpu()
    draw()
    assert torch.equal(torch.rand(9, device="xla", generator=generator.manual_seed(5)).cpu(), first)


@pytest.mark.parametrize("kernels", [True, False], ids=["kernel", "stablehlo"])
@pytest.mark.usefixtures("either_way")
def test_distributions(kernels):
    count, previous = 200_000, core.set_cpu_kernels(kernels)
    try:
        uniform = torch.empty(count, device="xla").uniform_(2, 4)
        narrow = torch.rand(count, device="xla", dtype=torch.bfloat16)
        normal = torch.empty(count, device="xla", dtype=torch.float64).normal_(1, 3)
        kept = F.dropout(torch.ones(count, device="xla"), 0.3).cpu()
    finally:
        core.set_cpu_kernels(previous)
    uniform, narrow, normal = uniform.cpu(), narrow.cpu(), normal.cpu()
    # Five standard errors each.
    error = 5 / count**0.5
    assert 2 <= uniform.min() < uniform.max() < 4
    assert narrow.max() < 1
    assert abs(uniform.mean() - 3) < 0.58 * error
    assert abs(normal.mean() - 1) < 3 * error
    assert abs(normal.std() - 3) < 2.2 * error
    assert abs((kept == 0).float().mean() - 0.3) < 0.46 * error
    for lag in 1, 64, 256:
        assert abs(torch.corrcoef(torch.stack([uniform[lag:], uniform[:-lag]]))[0, 1]) < error


def test_fresh_numbers_compile_nothing():
    sums = [torch.randn(10, device="xla").sum().item() for _ in range(3)]
    with counting() as counts:
        sums += [torch.randn(10, device="xla").sum().item() for _ in range(47)]
    assert len(set(sums)) == 50
    assert counts["compilations"] == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_repeats_under_checkpointing(reentrant):
    def gradient(run):
        torch.manual_seed(3)
        x = torch.ones(100, device=instep.device(), requires_grad=True)
        run(lambda y: F.dropout(y * 2).square(), x).sum().backward()
        return x.grad.cpu()

    plain = gradient(lambda block, x: block(x))
    assert torch.equal(gradient(lambda *call: checkpoint(*call, use_reentrant=reentrant)), plain)

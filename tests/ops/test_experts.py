"""The grouped products of a mixture of experts."""

import itertools
import random

import pytest
import torch
from kernel_support import FLOATS, MARKS, check, randn

from instep._base.native import core
from support import assert_same_bits, compiling, counting

pytestmark = [*MARKS, pytest.mark.usefixtures("each_path")]


def grouped(a, b, ends):
    """Eager's own op has no float64, and wants aligned strides."""
    if a.is_xla:
        return torch._grouped_mm(a, b, ends)
    parts = [slice(*each) for each in itertools.pairwise([0, *ends.tolist()])]
    if a.dim() == 3:
        return torch.cat([x @ b[:, part] for x, part in zip(a, parts, strict=True)], 1)
    if b.dim() == 3:
        return torch.cat([a[part] @ x for x, part in zip(b, parts, strict=True)])
    return torch.stack([a[:, part] @ b[part] for part in parts])


def drawn_ends(draw, groups, total):
    """Some groups are empty."""
    ends = sorted(draw.choices([0, *draw.sample(range(total), groups // 2)], k=groups - 1))
    return torch.tensor([*ends, total], dtype=torch.int32)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_drawn_grouped_products(dtype):
    draw, cases = random.Random(0), []
    for groups in 1, 3, 9:
        rows, depth, width = draw.randint(20, 400), draw.randint(1, 300), draw.randint(1, 90)
        ends = drawn_ends(draw, groups, rows)
        turned = torch.randn(groups, width, depth).mT
        cases += [
            (grouped, torch.randn(rows, depth), turned, ends),
            (grouped, *randn((rows, depth), (groups, depth, width)), ends),
            (grouped, *randn((groups, width, depth), (depth, rows)), ends),
            (grouped, *randn((depth, rows), (rows, width)), ends),
        ]
    check(cases, dtype)


def test_other_offsets_run_the_same_program():
    draw, (a, b) = random.Random(0), randn((64, 8), (4, 8, 16))
    ours = a.to("xla"), b.to("xla")
    for _ in range(5):
        ends = drawn_ends(draw, 4, 64)
        with counting() as counts:
            found = torch._grouped_mm(*ours, ends.to("xla")).cpu()
        torch.testing.assert_close(found, torch._grouped_mm(a, b, ends))
    assert (counts["compilations"], counts["lowerings"], counts["fallbacks"]) == (0, 0, {})


def test_summing_the_experts_outputs_gives_the_same_bits_compiled_or_not():
    x, outputs = (each.to("xla") for each in randn((38, 32), (76, 32)))
    tokens, found = (torch.randperm(76) // 2).to("xla"), []
    for when in "never", "always":
        with compiling(when):
            found.append((torch.zeros_like(x).index_add(0, tokens, outputs) + x).cpu())
    assert_same_bits(*found)


def test_offsets_that_decrease_are_refused():
    a, b = (x.to("xla") for x in randn((64, 8), (2, 8, 16)))
    with pytest.raises(RuntimeError, match="offs must not be negative, nor decrease"):
        torch._grouped_mm(a, b, torch.tensor([40, 30], dtype=torch.int32).to("xla")).cpu()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("host_bytes", [-1, 1 << 20])
def test_tokens_are_counted_as_on_a_gpu(dtype, host_bytes):
    core.set_host_bytes(host_bytes)
    for chosen in torch.randint(8, (300,), dtype=dtype), torch.zeros(5, dtype=dtype):
        for bins, low, high in (8, 0, 7), (8, 0, 8), (3, 2, 5), (1, 0, 0), (7, 0, 0):
            counts = torch.histc(chosen.to("xla"), bins, low, high).cpu()
            torch.testing.assert_close(
                counts, torch.histc(chosen.double(), bins, low, high).to(dtype)
            )


def test_a_range_too_wide_to_count_exactly_is_refused():
    with pytest.raises(RuntimeError, match="passes 64 bits"):
        torch.histc(torch.tensor([0, 1 << 61]).to("xla"), 8, 0, 1 << 62).cpu()

"""A model's last product and its cross entropy, which never hold all the logits."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_support import FLOATS, MARKS, check, with_its_gradient

from support import assert_same_bits, peak_bytes_of

pytestmark = MARKS

ROWS, WIDTH, WORDS = 1031, 13, 30_011


def labels_of(rows, words):
    """A whole band has none."""
    labels = torch.randint(words, (rows,)).masked_fill(torch.rand(rows) < 0.3, -100)
    labels[rows // 5 : rows // 2] = -100
    return labels


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_cross_entropy_of_many_logits(dtype):
    logits, labels = torch.randn(67, 4001) * 3, labels_of(67, 4001)
    cases = [
        (partial(F.cross_entropy, reduction=reduction), logits, labels)
        for reduction in ("none", "mean", "sum")
    ]
    ignoring = partial(F.cross_entropy, ignore_index=0, reduction="none")
    check([*cases, (ignoring, logits.T.contiguous().T, labels.clamp(min=0))], dtype)


def test_the_second_derivative():
    function = with_its_gradient(partial(F.cross_entropy, reduction="none"))
    check([(function, torch.randn(67, 4001), labels_of(67, 4001))])


def test_a_label_past_the_last_class_is_refused():
    with pytest.raises(IndexError, match="4001"):
        F.cross_entropy(torch.randn(67, 4001).to("xla"), torch.full((67,), 4001).to("xla")).item()


class Head:
    def __init__(self, device="xla", has_bias=False, autocast=False, is_turned=False):
        torch.manual_seed(0)
        weight = torch.randn(WIDTH, WORDS).T if is_turned else torch.randn(WORDS, WIDTH)
        leaves = [torch.randn(ROWS, WIDTH), weight / 4, *[torch.randn(WORDS)] * has_bias]
        self.leaves = [x.to(device).requires_grad_() for x in leaves]
        self.labels = labels_of(ROWS, WORDS).to(device)
        self.autocast = (
            torch.autocast(device, torch.bfloat16) if autocast else contextlib.nullcontext()
        )

    def step(self, keeps_logits=False):
        with self.autocast:
            logits = F.linear(*self.leaves)
        loss = F.cross_entropy(logits.float(), self.labels)
        self.results = [loss.detach(), *torch.autograd.grad(loss / 3, self.leaves)]
        self.logits = logits.detach() if keeps_logits else None
        return self


@pytest.mark.parametrize("options", [{}, {"has_bias": True}, {"is_turned": True}], ids=str)
def test_the_logits_are_never_whole_and_the_bits_are_the_same(options):
    fused, whole = Head(**options), Head(**options)
    assert peak_bytes_of(fused.step) < 0.4 * 4 * ROWS * WORDS
    assert peak_bytes_of(partial(whole.step, keeps_logits=True)) > 4 * ROWS * WORDS
    assert_same_bits(fused.results, whole.results)
    eager = Head("cpu", **options).step(keeps_logits=True)
    ours = [x.cpu() for x in (*fused.results, whole.logits)]
    torch.testing.assert_close(ours, [*eager.results, eager.logits], rtol=1e-4, atol=1e-5)


def test_autocast_gives_the_same_bits():
    fused, whole = (Head(has_bias=True, autocast=True) for _ in range(2))
    found = [x.cpu() for x in fused.step().results]
    assert_same_bits(found, whole.step(keeps_logits=True).results)


def test_a_row_without_a_label_still_spreads_its_nan():
    def gradient(device):
        head = Head(device)
        head.leaves[0].data[ROWS // 3, 0] = torch.nan
        return [x.cpu().isnan() for x in head.step().results]

    torch.testing.assert_close(gradient("xla"), gradient("cpu"))

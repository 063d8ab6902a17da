"""torch_xla's `scan`, `scan_layers` and `flash_attention`, against loops and a formula in eager."""

import re

import pytest
from common import assert_close

from program_support import run_program

pytestmark = [pytest.mark.timeout(240), pytest.mark.cpu_only("it chooses its own devices")]

CASES = "nests", "layers", "plain attention", "causal attention", "segments", "everything", "op"
REFUSALS = {
    "no function": "ValueError: scan: fn must be a function",
    "lengths": r"ValueError: .*shapes \[\[3, 2\], \[2, 2\]\]. Pass .* one size",
    "nothing": "ValueError: .*Pass one or more tensors",
    "no pair": "ValueError: .*must return a pair",
    "growing carry": r"ValueError: .*given shape \[\], and passes on shape \[2\]. Keep",
    "write": "RuntimeError: .*in-place operation. Clone",
    "other names": "ValueError: .*layers 0 and 1 .*only one has bias",
    "other shapes": r"ValueError: .*weight is \[2, 2\] in layer 0 and \[3, 2\] in layer 1",
    "heads": "ValueError: .*one number of heads",
    "one side's segments": r"ValueError: .*Pass both, as \[2, 4\] and \[2, 4\]",
    "other kernel": "NotImplementedError: .*paged_attention.*Pallas",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    found = run_program("scans.py", tmp_path_factory.mktemp("scans"))
    return lambda case: found[case][0]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("mode", ["alone", "in_spmd_mode"])
def test_results_and_gradients_are_eagers(results, mode, name):
    cases, fallbacks = results(mode)
    everyones, expected = cases[name]
    for found in everyones:
        assert_close(found, expected)
    assert not fallbacks


def test_gradients_are_divided_as_the_slices_and_the_weights_are(results):
    assert results("gradient_tiles") == [(1, 2, 2), (2, 2), (2, 2)]


def test_only_another_partition_computes_a_layer_again(results):
    assert results("recomputed") == [3, 3, 6]


@pytest.mark.parametrize("name", REFUSALS)
def test_what_torch_xla_refuses_is_refused_with_a_cure(results, name):
    errors, given = results("refusals")
    assert re.match(REFUSALS[name], errors[name]), errors[name]
    assert given.eq(1).all()

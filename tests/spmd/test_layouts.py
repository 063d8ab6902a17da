"""Models and drawn programs under SPMD, against one device."""

import functools

import llama
import pytest
import spmd_draws
import torch
from common import assert_close
from spmd_models import LAYOUTS, MODELS, steps

from program_support import run_program


@pytest.fixture(scope="module", params=[4, 8], ids=lambda count: f"{count} devices")
def devices(request):
    return request.param


@pytest.fixture(scope="module")
def results(devices, tmp_path_factory):
    return run_program("spmd_layouts.py", tmp_path_factory.mktemp("layouts"), devices)


@functools.cache
def eager(kind):
    models, _, losses = zip(*steps(kind), strict=True)
    return [loss.item() for loss in losses], models[-1]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", MODELS)
def test_a_layout_trains_as_eager_does_in_one_execution_a_step(results, kind, layout):
    [found], (losses, model) = results[f"{kind} {layout}"], eager(kind)
    assert_close(found["losses"], losses)
    assert_close(found["weights"], model.state_dict())
    last = found["last step"]
    assert (last["executions"], last["compilations"], found["fallbacks"]) == (1, 0, {})
    # The weights, and the optimizer's state.
    assert last["donated_bytes"] >= 2 * sum(weight.nbytes for weight in model.parameters())
    assert all(state == weight for weight, state in found["tiles"] if max(weight) > 1)
    assert any(max(weight) > 1 for weight, _ in found["tiles"]) == (layout != "data")


def test_drawn_programs_and_shardings_match_one_device(results, devices):
    [found] = results["drawn"]
    for seed, actual in zip(spmd_draws.seeds(devices), found, strict=True):
        expected = spmd_draws.run(seed, "xla" if spmd_draws.has_random_ops(seed) else "cpu")
        torch.testing.assert_close(
            actual, expected, atol=1e-4, rtol=1e-4, msg=lambda words, s=seed: f"seed {s}: {words}"
        )


def test_a_model_with_wrapped_layers_is_saved_under_its_own_names(results):
    assert results["saved_as_pretrained"] == [None]
    original = llama.llama()
    loaded = type(original).from_pretrained(results.folder / "pretrained")
    assert_close(loaded.state_dict(), original.state_dict(), tolerance=0)

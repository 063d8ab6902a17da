"""Lightning's own accelerator="tpu", through tests/programs/stock_lightning.py."""

import pytest
import torch
from common import Net, adam, assert_close, batches, contrastive_loss, eager, loss_of, samples

from program_support import run_program


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_program("stock_lightning.py", tmp_path_factory.mktemp("stock"), replicas=2)


@pytest.fixture(scope="module")
def fitted(results):
    (only,) = results["fit_and_evaluate"]
    return only


def test_fit_stops_early_with_eagers_weights(fitted):
    assert_close(fitted["weights"], eager(batches(2, shuffled=True), adam, clip=0.2))


def test_a_resumed_fit_goes_on_as_the_unbroken_one(fitted):
    assert_close(fitted["resumed"], eager(batches(3, shuffled=True), adam, clip=0.2))


def test_a_second_fit_raises(fitted):
    assert "Calling `trainer.fit()` twice" in fitted["again"]


def test_validation_averages_over_the_replicas(fitted):
    model = Net()
    model.load_state_dict(fitted["weights"])
    expected = loss_of(model, samples()[:]).item()
    assert fitted["validated"] == [{"score": pytest.approx(expected, abs=1e-4)}]


def test_a_constant_logged_over_uneven_samples_stays_constant(fitted):
    assert fitted["tested"] == [{"one": 1.0}]


def test_predict(results):
    assert results["predict"] == [None]  # It raised nothing. The replicas wrote their shares.
    seen = []
    for indices, outputs in results["predictions"]:
        order = [index for batch in indices for index in batch]
        assert_close(torch.cat(outputs), Net()(samples()[order][0]).detach())
        seen += order
    assert sorted(seen) == list(range(32))


def test_sync_grads_has_torch_xlas_derivative(results):
    def loss(model, batch):
        # A replica's slice holds the gradient of its own loss alone.
        own = model(batch[0])
        shares = [own[0::2], own[1::2]]
        held = [[x if i == rank else x.detach() for i, x in enumerate(shares)] for rank in (0, 1)]
        return sum(contrastive_loss(shares[r], torch.cat(held[r]), 4 * r) for r in (0, 1)) / 2

    assert_close(results["gathered"][0], eager(batches(shuffled=True), loss=loss))


def test_bf16_true(results):
    (weights,) = results["bf16"]
    assert_close(weights, {name: x.bfloat16().float() for name, x in weights.items()}, tolerance=0)
    # Four steps, each of which rounds weights under 1 to a multiple of 2**-8.
    assert_close(weights, eager(batches(shuffled=True)), tolerance=1e-2)


def test_fabric(results):
    assert_close(results["fabric"][0], eager(batches()))


def test_one_device_trains_apart_from_the_other_replicas(results):
    for k, weights in enumerate(results["one_device"]):
        assert_close(weights, eager(list(batches())[: 2 + k]))

"""InstepStrategy, through tests/programs/lightning_strategy.py."""

import itertools
from pathlib import Path

import decoders
import pytest
import torch
from common import (
    Net,
    adam,
    assert_close,
    batches,
    contrastive_loss,
    eager,
    loss_of,
    samples,
    sgd,
)

from program_support import run_program


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_program("lightning_strategy.py", tmp_path_factory.mktemp("strategy"))


@pytest.fixture(scope="module")
def launched(results):
    return results["launched"][0]


def model_with(weights):
    model = Net()
    model.load_state_dict({name.removeprefix("net."): x for name, x in weights.items()})
    return model


def test_tensor_parallel_and_sharded_weights_reach_the_caller(launched):
    assert_close(launched["weights"], eager(batches(), adam, clip=0.2))


@pytest.mark.parametrize("axis", ["pipeline", "context", "expert"])
def test_another_axis_gives_one_devices_weights_and_metric(results, axis):
    model, data = decoders.build("mixtral"), list(map(decoders.batch, range(2)))
    _, expected = decoders.on_one_device(model, data)
    mean = sum(model(**batch).logits.mean().item() for batch in data) / len(data)
    for found, _ in results["along_other_axes"]:
        assert_close(found[axis][0], expected)
        assert found[axis][1] == pytest.approx(mean, abs=1e-5)


def test_a_pipeline_trains_under_fabric(results):
    _, expected = decoders.on_one_device(decoders.build("mixtral"), map(decoders.batch, range(2)))
    assert_close(results["along_other_axes"][0][0]["fabric"], expected)


def test_a_pipeline_asks_for_manual_optimization(results):
    assert "Set automatic_optimization to False" in results["along_other_axes"][0][1]


def test_metrics_count_each_sample_once_under_tensor_parallelism(launched):
    score = loss_of(model_with(launched["weights"]), samples()[:]).item()
    assert launched["metrics"]["score"] == pytest.approx(score, abs=1e-4)
    assert launched["metrics"]["seen"] == 32


def test_the_best_checkpoint_is_one_file_of_whole_cpu_tensors(launched):
    best = Path(launched["best"])
    assert list(best.parent.iterdir()) == [best]
    assert b"xla" not in best.read_bytes()
    saved = torch.load(best)
    model = model_with(saved["state_dict"])
    assert_close(model.state_dict(), launched["weights"], tolerance=0)
    moments = [state["exp_avg"].shape for state in saved["optimizer_states"][0]["state"].values()]
    assert moments == [parameter.shape for parameter in model.parameters()]


def test_the_caller_names_the_folder_that_the_replicas_logged_to(launched, results):
    (written,) = results.folder.glob("launched/*/*/metrics.csv")
    assert launched["log_dirs"] == [str(written.parent)] * 2


def test_the_callers_checkpoint_has_the_optimizers_state(launched, results):
    own, replicas = map(torch.load, (results.folder / "by-the-caller.ckpt", launched["best"]))
    assert_close(*(each["optimizer_states"][0]["state"] for each in (own, replicas)), tolerance=0)


def test_layers_that_the_replicas_made_reach_the_caller(results):
    assert_close(results["made_in_setup"][0], eager(batches()))


def test_it_resumes_in_another_layout(launched):
    assert_close(launched["resumed"], eager(batches(2), adam, clip=0.2))
    assert launched["steps"] == 8


def test_a_second_fit_raises_rather_than_reset_the_optimizer(launched, results):
    for error in launched["again"], results["lent_twice"][0][3]:
        assert "Pass ckpt_path= to resume" in error


def test_a_launch_returns_every_replicas_predictions(launched):
    x = samples()[:][0]
    expected = model_with(launched["resumed"])(torch.cat([x[0::2], x[1::2]]))
    assert_close(launched["predictions"], expected.detach())


def test_fabric_trains_saves_loads_and_accumulates(results):
    model = Net()
    optimizer = sgd(model.parameters())
    eager(batches(), lambda _: optimizer, model=model)
    assert_close(torch.load(results.folder / "fabric.ckpt")["model"], model.state_dict())
    gradients = torch.autograd.grad(loss_of(model, samples()[:]), list(model.parameters()))
    assert torch.nn.utils.get_total_norm(gradients) > 0.1  # So the clipping acts.
    expected = eager(batches(), lambda _: optimizer, clip=0.1, accumulate=4, model=model)
    assert_close(results["launched_fabric"][0], expected)


def test_hooks_see_the_whole_batchs_gradient_before_clipping(results):
    model = Net()
    loss_of(model, next(batches())).backward()
    assert_close(results["reduced_before_hooks"], [model.up.bias.grad] * 2, tolerance=1e-6)


def test_accumulation_reduces_once_a_step(results):
    weights, in_four_steps, in_two_steps = results["accumulated"][1]
    assert_close(weights, eager(batches(), accumulate=2, clip=0.2))
    assert in_four_steps - in_two_steps == 2


def test_sync_grads_gives_one_devices_gradients(results):
    def loss(model, batch):
        own = model(batch[0])
        return contrastive_loss(own, own, 0)

    assert_close(results["gathered"], [eager(batches(), loss=loss)] * 2)


def test_manual_optimization(results):
    assert_close(results["manual"], [eager(batches(), clip=0.2)] * 2)


@pytest.mark.parametrize("case", ["adversarial", "averaged", "averaged_stochastically"])
def test_a_gan_and_weight_averaging_work_on_shards(results, case):
    for found, expected in results[case]:
        assert_close(found, [expected] * 3)


def test_a_step_that_all_or_some_replicas_skip(results):
    steps = itertools.count()

    def loss(model, batch):
        index = next(steps)
        if index == 2:
            return loss_of(model, [part[:4] for part in batch]) / 2
        return None if index == 1 else loss_of(model, batch)

    assert_close(results["skipped"], [eager(batches(), loss=loss)] * 2)


def test_skipping_the_last_micro_batch_under_sharding(results):
    steps = itertools.count()

    def loss(model, batch):
        return None if next(steps) == 1 else loss_of(model, batch)

    expected = eager(batches(), loss=loss, accumulate=2, clip=0.2)
    assert_close(results["skipped_when_sharded"], [expected] * 2)


def test_bf16_mixed(results):
    weights, dtype = results["bf16_mixed"][0]
    assert dtype == torch.bfloat16
    # Each replica rounds its own half of a gradient to 8 bits.
    assert_close(weights, eager(batches(), loss=torch.autocast("cpu")(loss_of)), tolerance=2e-3)


def test_16_mixed_scales_by_default_and_keeps_a_users_scaler(results):
    expected = eager(batches(), loss=torch.autocast("cpu", torch.float16)(loss_of))
    for runs in results["f16_mixed"]:
        # The user's starts at 4, and doubles after every two steps.
        assert [run[1:] for run in runs] == [(torch.float16, 2**16), (torch.float16, 16)]
        # It has 3 bits more than bfloat16.
        assert_close([run[0] for run in runs], [expected] * 2, tolerance=2e-3 / 8)


def test_bf16_true(results):
    for weights, dtype in results["bf16_true"]:
        assert {dtype, *(x.dtype for x in weights.values())} == {torch.bfloat16}
        # Four steps, each of which rounds weights under 1 to a multiple of 2**-8.
        assert_close({name: x.float() for name, x in weights.items()}, eager(batches()), 1e-2)


def test_sequence_parallelism(results):
    for weights, are_split in results["by_sequence"]:
        assert are_split == {True}
        assert_close(weights, eager(batches()))


def test_fabric_with_tensor_parallelism(results):
    # Tensor peers share one loader's batches, of 4.
    expected = eager(samples()[part] for part in torch.arange(32).split(4))
    for weights, outputs in results["fabric_by_tensor"]:
        assert outputs == {(True, torch.float32)}
        assert_close(weights, expected)


def test_fabric_with_mixed_precision(results):
    def loss(model, batch):
        # Fabric's autocast ends with the model's call.
        return loss_of(lambda x: torch.autocast("cpu")(model)(x).float(), batch)

    for weights, outputs in results["fabric_mixed"]:
        assert outputs == {(False, torch.bfloat16)}
        assert_close(weights, eager(batches(), loss=loss), tolerance=2e-3)


def test_sharded_replicas_predict_different_numbers_of_batches(results):
    expected = Net()(samples(5)[:][0]).detach()
    assert_close(results["uneven_predictions"], [expected[k::2].split(2) for k in (0, 1)])


def test_one_devices_metrics_are_its_own_until_its_run_ends(results):
    assert results["metrics_alone"] == [(5, 4, False, 8), (5, 8, False, 8)]


def test_the_model_is_plain_again_after_fit(results):
    expected = eager(batches())
    for weights, on_cpu, _, _ in results["lent_twice"]:
        assert_close(weights, expected)
        assert_close(on_cpu, model_with(expected)(samples()[:][0]).detach())
    saved = torch.load(results.folder / "after.ckpt")
    assert saved["optimizer_states"][0]["state"][0]["momentum_buffer"].shape == (6, 4)


def test_a_constant_logged_over_uneven_samples_stays_constant(results):
    assert [tested for _, _, tested, _ in results["lent_twice"]] == [[{"one": 1.0}]] * 2


def test_one_device_trains_with_no_traffic(results):
    for k, (weights, collectives) in enumerate(results["alone"]):
        assert_close(weights, eager(list(batches())[: 2 + k]))
        assert collectives == 0


@pytest.mark.parametrize("rate", [1, 7, 20])
def test_the_bar_loggers_and_metrics_compile_nothing_after_the_third_step(results, rate):
    for counts in results["compilations"]:
        after_each_step = counts[rate]
        assert after_each_step[0] < after_each_step[3] == after_each_step[50]


def test_a_shuffled_loader_gives_the_weights_of_lightning_on_one_device(results):
    for weights, expected in results["shuffled"]:
        assert_close(weights, expected)


@pytest.mark.parametrize("name", ["stream", "list", "sampler"])
def test_loaders_cover_their_data_once(results, name):
    first, second = (each[name] for each in results["covered"])
    assert sorted(first + second) == [*range(11)]


def test_tensor_peers_get_one_batch_whatever_their_seeds(results):
    first, second = results["peers_batches"]
    assert [len(each) for each in first] == [3, 3, 3]
    assert first == second


def test_a_loader_that_is_not_to_be_split_is_left_alone(results):
    assert results["left_alone"] == [[[*range(11)]] * 2] * 2


def test_a_loader_with_a_state_resumes_where_training_stood(results):
    first, second = results["stateful"]
    assert sorted(first + second) == [*range(64)]


def test_a_replicas_failure_reaches_the_caller(results):
    (error,) = results["failure"]
    assert error.startswith("ReplicaError: Replica 1 raised")
    assert "a bad batch" in error


def test_refusals(results):
    causes = "needs a multiple of that many replicas", "or [k] for one device"
    causes += tuple(f"InstepStrategy: {name}" for name in ("shard", "plan", "sequence_parallel"))
    for error, cause in zip(results["refusals"][0], causes, strict=True):
        assert cause in error

"""torch_xla's API, through tests/programs/xla_api.py."""

import importlib.metadata
import importlib.util
import sys

import pytest
import torch
from common import Net, adam, assert_close, batches, eager, loss_of

from program_support import run_program
from support import INSTEP, Job, write_script


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_program("xla_api.py", tmp_path_factory.mktemp("torch_xla"), replicas=2)


def test_importing_instep_brings_no_torch_xla():
    assert importlib.util.find_spec("torch_xla") is None
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("torch_xla")


def test_counting_devices_starts_no_client_or_thread(results):
    assert results["before_spawn"] == [("2.9.0", (2, 2, "xla:0"), 0, False)] * 2


def test_a_spawn_gives_n_replicas_in_all_and_only_the_first_copy_goes_on(results):
    assert results["place"] == [(0, 2, True, 0), (1, 2, False, 1)]
    assert results["after_spawn"] == [(1, 2, 3.0)]
    again = sorted(path.name for path in results.folder.glob("again-*"))
    assert again == ["again-0-of-2", "again-1-of-2"]


def test_the_tutorial_loop_trains_and_saves_as_eager(results):
    expected = eager(batches())
    for weights, closures, loaded in results["tutorial_loop"]:
        assert_close(weights, expected)
        assert closures == 4
        assert_close(loaded, {"model": expected, "steps": 4})
    assert_close(torch.load(results.folder / "model.pt"), expected)


def test_collectives(results):
    for rank, found in enumerate(results["collectives"]):
        assert found == {
            "in place": [1.5, 2.5],
            "broadcast": [6],
            "gathered": [3, 4],
            "product": [6],
            "alone": [2 + rank],
            "scattered": [[6], [22]][rank],
            "exchanged": [[0, 1], [10, 11]][rank],
            "permuted": [8 - rank],
            "c10d": [3],
            "rendezvous": [b"", b"x"],
            "mesh": [1, 2],
            "chosen": [None, "cpu"][rank],
        }


def test_collectives_pass_through_torch_compile(results):
    assert results["compiled"] == [[4, 5]] * 2


def test_functions_keep_torch_xlas_derivatives(results):
    # Of all_gather, and of half the sum, the product and the maximum of 2 and 3.
    assert results["derivatives"] == [[10, 5, 15, 0], [21, 5.5, 11, 5.5]]


def test_sync_batch_norm_uses_the_whole_batch(results):
    norm = torch.nn.BatchNorm1d(4)
    expected = norm(next(batches())[0])
    assert_close(torch.cat([output for output, _ in results["batch_norm"]]), expected.detach())
    state = norm.state_dict()
    del state["num_batches_tracked"]
    assert_close(results["batch_norm"][1][1], state)


def test_wrong_derivatives_and_divisors_are_told_once_with_the_right_call(results):
    for told in results["told"]:
        calls = "instep.all_reduce does", "instep.all_gather does", '"mean", group)'
        assert [call in words for (words, _), call in zip(told, calls, strict=True)] == [True] * 3
        assert all(is_at_users_line for _, is_at_users_line in told)


def test_zero_redundancy_optimizer_trains_and_resumes_as_eager(results):
    for weights, shape in results["zero"]:
        assert_close(weights, eager(batches(), adam, clip=0.2))
        assert shape == (2, 6)  # Of 3 rows.


def test_fsdp_trains_as_eager_and_consolidates(results):
    for weights, held in results["sharded"]:
        assert_close(weights, eager(batches(), adam, clip=0.2))
        assert held < 0.6 * sum(parameter.numel() for parameter in Net().parameters())


def test_hybrid_fsdp_reduces_between_its_groups(results):
    # As in torch_xla, the sum of the two groups' means is divided by the job's 4 replicas.
    expected = eager(batches(), loss=lambda model, batch: loss_of(model, batch) / 2, clip=0.3)
    assert_close([weights for weights, _ in results["hybrid"]], [list(expected.values())] * 4)


def test_fsdp_refuses_groups_and_ranks_that_do_not_fit_its_shards(results):
    causes = "hold the same shard", "Pass sharding_groups", "sharding_rank is", "world_size is 4"
    for _, errors in results["hybrid"]:
        for error, cause in zip(errors, causes, strict=True):
            assert cause in error


def test_a_parallelized_model_is_not_averaged_again(results):
    assert_close(results["on_a_mesh"], [eager([next(batches())])] * 4)


def test_the_random_state_is_an_integer_that_restores_it_and_reading_changes_nothing(results):
    found = results["random_state"][0]
    for unsaved, saved, repeats in found.values():
        assert unsaved == [drawn for _, drawn in saved] == repeats
        assert unsaved[0] != unsaved[1]
    # Accelerate sends it as a tensor.
    assert torch.tensor([state for state, _ in found[5][1]]).dtype == torch.int64


def test_autocast_and_skipping_optimizers(results):
    dtype, (start, skipped, stepped) = results["mixed_precision"][0]
    assert dtype == torch.bfloat16
    assert skipped == start == pytest.approx(stepped + 1)


def test_xla_use_bf16_rounds_values_and_keeps_dtypes(results):
    third = torch.tensor(1 / 3)
    expected = (torch.float32, third.bfloat16().item()), (torch.float32, third.item())
    assert results["narrowing"][0] == expected


def test_xla_use_bf16_lets_a_fused_optimizer_count_past_256(results):
    step, weight = results["narrow_steps"][0]
    assert step == 259
    assert torch.equal(weight, weight.bfloat16().float())


def test_metrics(results):
    counts, steps, report = results["metrics"][0]
    assert (counts, steps) == ([1, 3], 3)
    assert "Metric: ExecuteTime\n  TotalSamples: 3" in report


def test_the_serial_executor_runs_one_at_a_time(results):
    first, second = sorted(results["one_at_a_time"])
    assert first[1] <= second[0]


def test_refusals_say_what_to_do(results):
    cures = [
        "Tensors are sharded only in SPMD mode. Call torch_xla.runtime.use_spmd()",
        "scaled_dot_product_attention",
        "reduce_type must be one of",
        "shard_count is 8, but the group has 2 replicas",
        "There is no device 5: this host has 2",
        "This is already a replica",
        "has full_graph=True, but ran as several programs",
    ]
    for error, cure in zip(results["refusals"][0], cures, strict=True):
        assert cure in error


@pytest.mark.cpu_only("it chooses its own devices")
def test_plain_python_spawns_cpu_num_devices_even_after_using_the_device(tmp_path):
    script = """
        import instep.compat
        import multiprocessing, torch, torch_xla
        import torch_xla.core.xla_model as xm

        def replica(index, queue):
            total = xm.all_reduce("sum", start + index).item()
            queue.put((total, torch.rand(1).item()))

        start = torch.ones(1, device=xm.xla_device())
        torch.manual_seed(0)
        queue = multiprocessing.Manager().Queue()
        torch_xla.launch(replica, args=(queue,), start_method="fork")
        assert [queue.get(), queue.get()] == [(3, torch.rand(1).item())] * 2
    """
    Job(sys.executable, write_script(tmp_path, script), env={"CPU_NUM_DEVICES": "2"}).succeed()


def test_a_spawned_replicas_failure_ends_the_run_under_its_own_ordinal(tmp_path):
    script = """
        import os, sys
        os.environ["PJRT_DEVICE"] = "TPU"
        import torch.distributed as dist
        import torch_xla
        import torch_xla.core.xla_model as xm

        dist.init_process_group("xla", init_method="xla://")

        def replica(index):
            dist.init_process_group("xla", init_method="xla://")  # A fork must not inherit one.
            dist.barrier()
            if index == 1:
                sys.exit(7)
            xm.rendezvous("never")

        torch_xla.launch(replica, start_method="fork")
    """
    job = Job(*INSTEP, "run", "--replicas", 2, write_script(tmp_path, script)).finish()
    assert job.status == 7
    assert job.stderr.endswith("instep: Replica 1 exited with status 7.\n")


def test_one_replica_behaves_as_in_torch_xla(tmp_path):
    source = """
        import torch, torch_xla, torch_xla.amp
        import torch_xla.core.xla_model as xm
        from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

        x = torch.ones(4, 2).to(torch_xla.device())
        assert xm.all_reduce("sum", x, scale=0.5).sum() == 8

        layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        layers.register_buffer("table", torch.ones(2))
        model = XlaFullyShardedDataParallel(layers, compute_dtype=torch.bfloat16)
        assert layers.table.dtype == model(x).dtype == torch.bfloat16

        with torch_xla.amp.autocast(x.device):
            y = layers[0](x)
            assert y.dtype == torch.bfloat16
            assert {z.dtype for z in (y.softmax(1), y**2, layers[1](y))} == {torch.float32}
    """
    Job(*INSTEP, "run", write_script(tmp_path, source)).succeed()


@pytest.mark.parametrize("mode", [0o700, 0o770], ids=oct)
def test_the_persistent_cache_is_used_or_the_reason_is_given(tmp_path, monkeypatch, mode):
    monkeypatch.delenv("INSTEP_CACHE")
    tmp_path.chmod(mode)
    variables = {"XLA_PERSISTENT_CACHE_PATH": str(tmp_path), "INSTEP_COMPILE": "always"}
    source = "import torch, instep; torch.ones(2).to('xla').mul(2).cpu()"
    job = Job(sys.executable, "-c", source, env=variables).succeed()
    assert any(tmp_path.iterdir()) == (mode == 0o700) == ("chmod go-w" not in job.stderr)

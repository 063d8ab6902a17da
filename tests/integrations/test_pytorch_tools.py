"""DTensor, both FSDPs and torch.distributed.checkpoint give one CPU device's numbers."""

import functools
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, batches, eager, loss_of, samples
from llama import eager_weights
from torch.distributed.tensor import Shard

from program_support import run_program
from support import Job, write_script

expected_llama = functools.cache(eager_weights)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_program("pytorch_tools.py", tmp_path_factory.mktemp("tools"), replicas=4)


def assert_trained_llama(found):
    assert_close(found["weights"], expected_llama())
    assert (found["executions"], found["compilations"], found["fallbacks"]) == (1, 0, {})


@pytest.mark.parametrize("case", ["sharded", "split_in_pairs"])
def test_a_llama_trains_in_one_program_a_step(results, case):
    for found in results[case]:
        assert_trained_llama(found)


def test_a_llama_under_both_resumes_in_another_layout(results):
    for both, resumed in results["both_and_resumed"]:
        assert_trained_llama(both)
        assert_close(resumed["weights"], expected_llama())


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("hybrid", {}),
        ("resharded_in_pairs", {}),
        ("offloaded", {}),
        ("accumulated", {"accumulate": 2}),
        ("divided_by_eight", {"loss": lambda model, batch: loss_of(model, batch) / 2}),
        ("first_fsdp", {}),
        ("first_fsdp_nested", {}),
        ("replicated", {}),
    ],
)
def test_a_kind_of_sharding(results, case, options):
    for weights in results[case]:
        assert_close(weights, eager(batches(), **options))


def test_mixed_precision_computes_in_bf16_and_keeps_float32(results):
    for weights, dtypes in results["mixed_precision"]:
        assert dtypes == {torch.bfloat16}
        assert_close(weights, eager(batches()), tolerance=2**-8)


def test_a_meta_model_is_drawn_or_loaded(results):
    for drawn, weights in results["from_meta"]:
        assert drawn.unique().numel() == drawn.numel()
        assert drawn.abs().max() <= 0.5
        assert_close(weights, eager(batches()))


def test_sharding_a_layer_lets_go_of_its_whole_weights(results):
    assert results["left_to_cut"] == [[0, 0, 0]] * 4


def test_loss_parallel(results):
    x, labels = samples()[:8]
    loss = F.cross_entropy(x.requires_grad_(), labels)
    for found in results["parallel_loss"]:
        assert_close(found, (loss, *torch.autograd.grad(loss, x, retain_graph=True)))


def test_attention_stays_split_by_samples_and_heads(results):
    for causal, masked, placements in results["attention"]:
        assert_close(*causal)
        assert_close(*masked)
        assert placements == (Shard(0), Shard(1))


def test_sequence_parallel(results):
    for found, expected in results["split_sequence"]:
        assert_close(found, expected)


def test_uneven_shards_are_redistributed(results):
    whole = torch.arange(35.0).view(5, 7)
    for found in results["redistributed"]:
        assert_close(found, ([whole] * 3, whole @ whole.T), tolerance=0)


def test_random_numbers_differ_between_shards_and_not_between_copies(results):
    first, second, copy_of_first, _ = results["random_numbers"]
    assert_close(first, copy_of_first, tolerance=0)
    assert torch.stack([*first[:2], *second[:2]]).unique().numel() == 4 * first[0].numel()
    assert not first[2].equal(second[2])


def test_meshes_convert_both_ways(results):
    for found in results["meshes"]:
        assert found["groups"] == found["ours"]
        assert "holds all 4 replicas in order" in found["slice"]


def test_code_for_any_accelerator_finds_the_device(results):
    for found in results["generic_code"]:
        assert found["device"] == torch.device("xla:0")
        assert found["milliseconds"] > 0
        assert found["bytes"] >= 512 * 512 * 4
        assert found["batches"] == [[0, 1], [2, 3]]
        assert found["compiled"] == pytest.approx([4 * math.sin(i) for i in range(3)])
        assert "is not this replica's" in found["another"]


def test_a_mesh_needs_no_launcher(tmp_path):
    source = """
        import torch, instep
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(torch.nn.Linear(2, 1), mesh=instep.Mesh(data=1).to_device_mesh())
        model(torch.ones(2, device="xla")).backward()
        print(model.weight.grad.full_tensor().tolist(), torch.accelerator.current_accelerator())
    """
    own = torch.accelerator.current_accelerator()
    job = Job(sys.executable, write_script(tmp_path, source)).succeed()
    assert job.stdout == f"[[1.0, 1.0]] {own}\n"


@pytest.mark.parametrize("use", [torch.Tensor.cpu, torch.exp, torch.Tensor.zero_, torch.clone])
def test_a_tensor_whose_storage_was_shrunk_raises(use):
    x = torch.arange(8.0).to("xla").cos()
    head = x[:2]
    x.untyped_storage().resize_(8)
    assert_close(head.cpu(), torch.arange(2.0).cos())
    with pytest.raises(RuntimeError, match="needs 32 bytes, but its storage was resized to 8"):
        use(x)
    x.untyped_storage().resize_(0).resize_(32)
    assert x.fill_(1).sum().item() == 8

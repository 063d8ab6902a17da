"""torch_xla's SPMD names and Trainer's FSDPv2, through tests/programs/spmd_api.py."""

import re

import pytest
import safetensors.torch
import spmd_cases
import torch
from common import adam, assert_close, batches, eager, weights_of
from spmd_cases import SPECS, counted
from torch.distributed.tensor import Replicate, Shard

from program_support import run_program


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_program("spmd_api.py", tmp_path_factory.mktemp("spmd_api"), replicas=4)


@pytest.fixture
def found(results):
    """What the program's case of that name returned."""
    return lambda case: results[case][0]


def test_the_job_is_one_replica_of_four_devices(found):
    assert found("counts") == (True, (1, 1, 1, 1), (4, 4), [torch.device("xla:0")])


def test_a_hybrid_mesh_keeps_a_slice_together(found):
    assert found("meshes") == ([[0, 2], [1, 3]], {"x": 2, "y": 2}, (4,))


@pytest.mark.parametrize("index", range(len(SPECS)), ids=[str(spec) for spec, _ in SPECS])
def test_each_form_of_spec_divides_an_uneven_tensor(found, index):
    text, kind, whole, shards = found("specs")[index]
    assert text == SPECS[index][1]
    assert kind == {4: "PARTIAL", 5: "REPLICATED"}.get(index, "TILED")
    assert whole.equal(counted(5, 3))
    covered = torch.zeros(5, 3)
    for padded, unpadded, indices, replica in shards:
        place = tuple(indices) if isinstance(indices, list) else indices
        assert unpadded.equal(whole[place])
        assert (padded.shape, padded.sum()) == (shards[0][0].shape, unpadded.sum())
        covered[place] += replica == 0
    assert covered.eq(1).all()


def test_shards_are_loaded_and_a_mark_is_cleared(found):
    whole, text, is_same, mark = found("loaded_shards")
    assert whole.equal(-counted(5, 3))
    assert text == "{devices=[2,1,2]0,1,2,3 last_tile_dim_replicate}"
    assert (is_same, mark) == (True, None)


def test_a_sharded_tensor_passes_gradients_and_is_saved_plain(found):
    kinds, text, gradient, saved, copied = found("sharded_tensors")
    assert kinds == ["XLAShardedTensor", "Tensor", "Tensor", "Tensor", "XLAShardedTensor"]
    assert text == "650.0"
    assert_close((gradient / 2, saved, copied), (counted(4, 3),) * 3, 0)


def test_a_gradient_is_marked_with_and_without_torch_compile(found):
    for text, inputs_mark, gradient in found("marked_gradients"):
        assert (text, inputs_mark) == (SPECS[4][1], None)
        assert gradient.equal(2 * counted(3, 4))


def test_shard_as_divides_one_tensor_as_another(found):
    text, values = found("alike")
    assert text == SPECS[1][1]
    assert values.equal(counted(4, 4) + 1)


def test_a_manual_region_works_on_each_part_and_has_gradients(found):
    shape, joined, gradient = found("manual_regions")
    whole = counted(4, 3).requires_grad_()
    expected = torch.cat([part.cumsum(0).square() for part in whole.chunk(2)])
    expected.sum().backward()
    assert shape == (2, 3)
    assert_close((joined, gradient), (expected, whole.grad), 0)


def test_a_manual_region_reduces_within_groups(found):
    summed, shared, crossed = found("manual_collectives")
    rows = counted(4, 2)
    assert summed.equal((rows + rows.roll(2, 0)) / 2)
    assert shared.flatten().tolist() == [5, 7, 6, 8]
    assert "do not lie along axes of the manual region's mesh" in crossed


def test_a_loader_marks_by_rank_or_by_key(found):
    tiles, sent = zip(*found("loaders"), strict=True)
    assert tiles == ([(2, 1), None], [None, (2,)], [(2, 2), None])
    assert_close(sent, ({"x": counted(6, 3), "y": counted(6)},) * 3, 0)


def test_a_minibatch_is_a_hosts_share_of_the_rows(found):
    shapes, (inputs, labels), error = found("second_hosts_rows")
    assert shapes == [(4, 3), (4,)]
    assert [part.tolist() for part in inputs] == [[[1, 2], [4, 5]], [[3, 0], [6, 0]]]
    assert [part.tolist() for part in labels] == [[1, 2]] * 2
    assert "Divide the first dimension over the axes that span the hosts" in error


def test_dtensors_calls_mark_tensors(found):
    layouts, gradient = found("dtensors")
    assert layouts == [((Shard(0),) * 2, SPECS[2][1]), ((Replicate(), Shard(1)), SPECS[4][1])]
    assert gradient.equal(torch.ones(4, 4))


def test_a_drawing_has_every_device(found):
    assert re.search(r"\[0, 2\] +│ +\w+ \[1, 3\]", found("drawing"))


def test_fsdp_v2_matches_eager(found):
    weights, weights_text, gradients_text, outputs_text = found("fsdp_v2")
    assert next(iter(weights)) == "_orig_module.up._orig_module.weight"
    weights = {name.replace("_orig_module.", ""): x for name, x in weights.items()}
    assert_close(weights, dict(eager(batches(), adam)))
    assert weights_text == gradients_text == "{devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}"
    assert outputs_text == SPECS[2][1]


def test_trainer_with_fsdp_v2_matches_eager_and_resumes(results, found, tmp_path):
    plain, outcome = spmd_cases.trainer(tmp_path, use_cpu=True), found("trainer")
    plain.train()
    plain.evaluate()
    assert_close(outcome["weights"], weights_of(plain.model))
    assert_close(outcome["resumed"], outcome["weights"], 1e-6)
    saved = safetensors.torch.load_file(results.folder / "model" / "model.safetensors")
    assert_close(
        saved | {"lm_head.weight": saved["model.embed_tokens.weight"]}, outcome["weights"], 0
    )
    for log, expected in zip(outcome["logs"], plain.state.log_history, strict=True):
        for name in expected.keys() & {"loss", "grad_norm", "eval_loss", "train_loss"}:
            assert log[name] == pytest.approx(expected[name], abs=1e-4)
    assert (outcome["mesh"], outcome["checkpoints"]) == ({"fsdp": 4, "tensor": 1}, True)


def test_under_fsdp_v2_a_device_holds_its_share_of_weights_and_state(found):
    assert found("trainer")["shares"] == pytest.approx([1 / 4] * 4, rel=0.15)


def test_recursive_wrap_passes_over_ignored_modules(found):
    assert found("wrapped_blocks") == (["Sequential", "Linear"], 12)


def test_calls_for_replicas_see_a_job_of_one(found):
    reduced, total, calls = found("replica_calls")
    assert (reduced.tolist(), total, calls) == ([1, 2, 3, 4], 3, [0])


def test_the_manuals_blocks_run(found):
    assert found("the_manual") > 0


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        ("mesh size", "has 8 places, but the job has 4 devices. Size it with global_runtime"),
        ("mesh ids", "each of the job's 4 devices once, not [0, 1, 1, 2]"),
        ("mesh shape", "mesh_shape must be a tuple of positive integers"),
        ("mesh names", "needs a name of its own for each axis"),
        ("hybrid", "must have the same number of axes"),
        ("rank", "is for 1 dimensions, but the tensor has shape [4, 4]. Give one entry for each"),
        ("name", "holds 'z', which is no axis of the mesh. Give each dimension None, one of ['x',"),
        ("index", "holds 2, which is no axis"),
        ("twice", "uses an axis of the mesh twice"),
        ("bare name", "such as ('xy',)"),
        ("cpu", 'Move it with .to("xla") first'),
        ("unlike", "with tensors of the same shapes, not [[4, 4]] and [[4]]"),
        ("no mesh", "call set_global_mesh first"),
        ("full shape", "Parts of shape [4, 4] do not make up [4, 4]"),
        ("outside", "depends on a weight of shape [4] that did not enter it"),
        ("few shards", "takes one shard for each of"),
        ("shard shape", "of shape [2, 4], padding included"),
        ("copies", "Change all the shards with the same indices alike"),
        ("keys", "has no entry for ['b']"),
        ("no dict", "but the batch is a Tensor"),
        ("minibatch", "Make it a multiple of 2"),
        ("no fsdp axis", "needs an axis named 'fsdp'"),
        ("wrapped twice", "Wrap each once"),
        ("no forward", "A ModuleList has no forward method"),
        ("auto", "Automatic sharding is not part of"),
        ("groups", "Write the op on whole tensors"),
        ("spawn", "Call the function directly"),
        ("launch", "SPMD mode"),
        ("fsdp v1", "Use SpmdFullyShardedDataParallel"),
        ("parallelize", "Use mark_sharding or SpmdFullyShardedDataParallel"),
        ("instep mesh", "Use the Mesh of torch_xla.distributed.spmd"),
    ],
)
def test_what_cannot_work_is_refused(found, attempt, words):
    assert words in found("refusals")[attempt]

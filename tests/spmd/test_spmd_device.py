"""Reads, writes, errors, kernels and the report in SPMD mode."""

import linecache
import re
import sys

import pytest
import torch
from spmd_cases import counted

from program_support import Results
from support import INSTEP, ROOT, Job, write_script

PROGRAM = ROOT / "tests/programs/spmd_device.py"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spmd_device")
    job = Job(*INSTEP, "run", "--replicas", 4, "--report", PROGRAM, folder).succeed()
    return Results(folder), job.stderr


@pytest.fixture
def found(run):
    return lambda case: run[0][case][0]


def source_at(words):
    return linecache.getline(str(PROGRAM), int(re.search(r"spmd_device\.py:(\d+)", words)[1]))


def test_any_view_of_uneven_parts_reads_as_on_one_device(found):
    x = counted(301, 7, 45)
    expected = x, x[299, 3, 44].item(), x[100:201, 2:5], (x + 1).permute(2, 0, 1)[7]
    torch.testing.assert_close(found("reads"), expected, atol=0, rtol=0)


def test_a_mark_stays_through_every_kind_of_write(found):
    whole, shapes, part = found("a_mark_through_writes")
    x = counted(300, 400) * 2
    x[5:9] *= 3
    assert whole.equal(x + counted(300, 400) + 1)
    assert shapes == [(150, 200)] * 4
    assert part.equal(whole[150:, :200])


def test_a_bad_index_on_one_device_raises_at_its_line(found):
    error = found("a_bad_index")
    assert error.startswith("IndexError")
    assert "index 8 " in error
    assert "F.embedding" in source_at(error)


def test_a_fallback_gets_the_whole_tensor(found):
    assert found("a_fallback").tolist() == [12, 13, 14, 15]


def test_each_sharding_is_a_program_of_its_own(found):
    assert found("shardings_in_the_key") == [1, 0, 1, 0, 0]


def test_ops_on_manual_parts_run_on_each_device_apart(found):
    whole, errors, afterwards = found("manual_parts")
    x = counted(5, 4)
    assert whole.equal(torch.cat([x[:3].sum(0).expand(3, 4), x[3:].sum(0).expand(2, 4)]))
    assert all("disable_manual_sharding" in error for error in errors)
    assert afterwards.equal(counted(3, 2) * 2)


def test_a_nan_and_a_16_bit_sum_survive_the_devices_reductions(found):
    x = counted(8, 3)
    x[7, 1] = torch.nan
    expected = [x.amax(0), x.amin(0), *x.max(0), torch.zeros(1, 1).half()]
    torch.testing.assert_close(found("edge_values"), expected, atol=0, rtol=0, equal_nan=True)


def test_a_gradient_an_optimizers_state_and_copies_are_divided_as_the_weight(found):
    assert found("what_follows_a_marked_weight") == [((1,), (0,))] * 4


def test_a_compiled_graph_that_clones_a_marked_input_is_not_frozen(found):
    assert found("compiled_clones") == [1, 3, 5, 7, 9]


@pytest.mark.cpu_only("it counts on the host's memory")
def test_a_step_that_does_not_fit_leaves_a_newly_marked_tensor_whole(found):
    error, whole, part = found("a_refused_step_that_marks")
    assert error.startswith("OutOfMemoryError")
    assert whole.equal(counted(7, 5))
    assert part.equal(whole[:, :3])


@pytest.mark.cpu_only("it has the kernels")
def test_no_kernel_has_an_operand_gathered(found):
    assert found("kernels_on_parts") == {
        "attention": [],
        "layers": [],
        "products": [("all_reduce", 4 * 32 * 4, "aten::addmm")],
        "convolution": [("all_reduce", 5 * 3 * 3 * 3 * 4, "aten::convolution_backward")],
    }


def test_a_marked_weight_is_never_whole_while_it_is_initialized(found):
    assert found("a_large_initialization") == []


def test_the_report_gives_the_partitioners_collectives_and_whole_tensors(run, found):
    assert found("a_large_whole_tensor") == 4 * 2048**2
    [reduction] = re.findall(r"1 all_reduce among 2, 512 B, for aten::addmm at .*", run[1])
    assert "F.linear" in source_at(reduction)
    warning = re.search(r"warning: every device has all 16.00 MiB of f32\[2048, 2048\].*", run[1])
    assert "x @ x.t()" in source_at(warning[0])


def test_the_mode_cannot_follow_the_devices_first_use(tmp_path):
    source = """
        import torch, instep.compat, torch_xla.runtime as xr
        torch.ones(1, device="xla")
        xr.use_spmd()
    """
    job = Job(sys.executable, write_script(tmp_path, source)).finish()
    assert "SPMD mode must be turned on before the first use of the device" in job.stderr


def test_a_script_never_divides_its_data_among_copies_that_then_end(tmp_path):
    script = write_script(tmp_path, "import instep; print(instep.world_size())")
    run = *INSTEP, "run", "--replicas", 2
    assert Job(*run, script, env={"XLA_USE_SPMD": "1"}).succeed().stdout == "1\n"
    script = write_script(
        tmp_path, "import torch_xla.runtime as xr; xr.world_size(); xr.use_spmd()"
    )
    assert "one of several replicas" in Job(*run, script).finish().stderr

"""SPMD on two hosts, whose accelerators the mock plugin plays."""

import sys

import pytest
import torch
import torch.distributed as dist
from common import adam, assert_close, batches, eager
from torch.nn import functional as F

import instep
from instep._base.native import core
from mock_support import as_both_plugins
from program_support import Results
from support import ROOT, Job

pytestmark = pytest.mark.cpu_only("it chooses its own devices")


def on_two_hosts(folder, cases, variables):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    variables |= {
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "LOCAL_WORLD_SIZE": "1",
        "LOCAL_RANK": "0",
    }
    command = sys.executable, ROOT / "tests/programs/spmd_hosts.py", folder, *cases
    jobs = [Job(*command, env=variables | {"RANK": i, "GROUP_RANK": i}) for i in "01"]
    return [job.finish() for job in jobs]


def on_the_mock(mock, folder, cases, **variables):
    variables |= as_both_plugins(mock, folder)
    variables |= {"MOCK_DEVICES": "2", "MOCK_LOG": str(folder / "log")}
    for job in on_two_hosts(folder, cases, variables):
        assert job.status == 0, job.stderr
    return Results(folder)


@pytest.fixture(scope="module")
def gpus(mock, tmp_path_factory):
    return on_the_mock(
        mock,
        tmp_path_factory.mktemp("gpus"),
        ["counts", "training", "random_numbers", "a_read_on_one_host"],
        PJRT_DEVICE="CUDA",
        MOCK_NAME="mock",
        CUDA_VISIBLE_DEVICES="0,1",
    )


@pytest.fixture(scope="module")
def tpus(mock, tmp_path_factory):
    return on_the_mock(
        mock,
        tmp_path_factory.mktemp("tpus"),
        ["variables", "weights_that_differ"],
        PJRT_DEVICE="TPU",
        MOCK_NAME="tpu",
        TPU_VISIBLE_CHIPS="0,1",
        TPU_HOST_BOUNDS="2,1,1",
    )


def test_each_host_drives_all_its_devices(gpus, tpus):
    assert gpus["counts"] == [(4, 2, [0, 1]), (4, 2, [2, 3])]
    log = (gpus.folder / "log").read_text()
    assert "node_id=1 num_nodes=2" in log
    assert "visible_devices" not in log
    assert tpus["variables"] == [["2,1,1", "1,2,1", "0,1"]] * 2


def test_hosts_with_their_own_rows_train_save_and_load_as_one_device(gpus):
    for models in gpus["training"]:
        assert_close(models, [eager(batches(), adam)] * 3)


def test_a_seed_gives_one_devices_random_numbers_under_any_sharding(gpus):
    previous = core.set_cpu_kernels(False)
    try:
        torch.manual_seed(0)
        x = torch.ones(7, 10, device=instep.device())
        expected = (F.dropout(x) + torch.randint_like(x, 9)).cpu()
    finally:
        core.set_cpu_kernels(previous)
    assert_close(gpus["random_numbers"], [[expected] * 3] * 2, tolerance=0)


def test_hosts_that_run_different_programs_raise(gpus):
    for error in gpus["a_read_on_one_host"]:
        assert "The hosts run different programs" in error
        assert "aten::mul" in error


def test_hosts_whose_unsharded_weights_differ_raise(tpus):
    for error in tpus["weights_that_differ"]:
        assert "Seed them alike" in error


def test_the_cpu_refuses_several_processes(tmp_path):
    for job in on_two_hosts(tmp_path, [], {}):
        assert "the CPU's plugin cannot reach another process" in job.stderr

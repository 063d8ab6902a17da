import os
import re
import shutil
import tempfile

import pytest
import torch

from instep import _platform
from instep._native import core
from support import IS_CPU, skip_if_short_of_devices

# Patterns for the ids of the tests that other platforms skip.
CPU_ONLY = (
    # They choose their own platform or devices.
    "test_check.py",
    "test_hosts.py",
    "test_package.py",
    "test_platforms.py",
    "test_torch_xla.py::test_plain_python_spawns_cpu_num_devices",
    "test_tpu.py",
    # They need the CPU's kernels, or its transport.
    "test_kernels.py",
    "test_launch.py::test_a_signal_to_the_launcher",
    "test_opinfo.py",
    "test_ops.py::.*cannot take these values",
    # They do what strict mode refuses, or expect the CPU's words. test_strict.py has the others.
    r"test_collectives.py::.*\[[a-z ]+-4\b",
    "test_faults.py::test_every_replica_raises_and_says_why",
    # They count the pages of the CPU's buffers.
    "test_framework.py::test_checkpoints_under_autocast_save_memory",
    "test_sharded_state.py::.*(frees_frozen_weights|holds_its_share|keeps_no_autocast_copies)",
    "test_step.py::test_a_loop_that_never_syncs_has_bounded_memory",
    "test_step.py::test_dropped_gradients_are_freed",
    "test_step.py::test_accumulation_keeps_the_memory",
    "test_tensor_parallel_layers.py::test_memory_falls_with_the_degree",
)


def pytest_configure(config):
    try:
        _platform.choose()
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    # A replica that waits this long has hung. pytest's timeout is each test's own deadline.
    os.environ["INSTEP_TIMEOUT"] = "120"
    if "INSTEP_CACHE" not in os.environ:
        os.environ["INSTEP_CACHE"] = folder = tempfile.mkdtemp(prefix="instep-cache-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_report_header():
    return f"instep: on {_platform.choose().plugin}"


def pytest_collection_modifyitems(items):
    for item in items:
        if not IS_CPU and re.match("|".join(CPU_ONLY), f"{item.path.name}::{item.name}"):
            item.add_marker(pytest.mark.skip(reason="It needs the CPU platform."))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except (Exception, pytest.fail.Exception) as error:
        skip_if_short_of_devices(f"{error}\n{error.__context__}")
        raise


pytest_runtest_setup = pytest_runtest_call


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def all_on_device():
    """Small integer ops would otherwise run on the host, and their lowerings go untested."""
    previous = core.set_host_bytes(-1)
    yield
    core.set_host_bytes(previous)

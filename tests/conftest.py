import os
import shutil
import tempfile

import pytest
import torch

from instep._native import core


def pytest_configure(config):
    # A replica that waits this long has hung. pytest's timeout is each test's own deadline.
    os.environ["INSTEP_TIMEOUT"] = "120"
    if "INSTEP_CACHE" not in os.environ:
        os.environ["INSTEP_CACHE"] = folder = tempfile.mkdtemp(prefix="instep-cache-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def all_on_device():
    """Small integer ops would otherwise run on the host, and their lowerings go untested."""
    previous = core.set_host_bytes(-1)
    yield
    core.set_host_bytes(previous)

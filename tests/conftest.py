import collections
import os
import shutil
import tempfile

import pytest
import torch

from instep._base.native import core
from instep._runtime import platforms
from mock_support import build_mock
from support import IS_CPU, compiling, skip_if_short_of_devices

# Files run from the largest down, so that the workers end together. These have few, long tests.
LONGEST = "processors", "axes", "check", "compilers", "layouts"


def pytest_configure(config):
    try:
        platforms.choose()
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    # A replica that waits this long has hung. pytest's timeout is each test's own deadline.
    os.environ["INSTEP_TIMEOUT"] = "120"
    if "INSTEP_CACHE" not in os.environ:
        os.environ["INSTEP_CACHE"] = folder = tempfile.mkdtemp(prefix="instep-cache-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_report_header():
    return f"instep: on {platforms.choose().plugin}"


def pytest_collection_modifyitems(items):
    sizes = collections.Counter(item.path for item in items)
    items.sort(key=lambda x: (x.path.stem.removeprefix("test_") not in LONGEST, -sizes[x.path]))
    for item in items if not IS_CPU else ():
        if marker := item.get_closest_marker("cpu_only"):
            item.add_marker(
                pytest.mark.skip(reason=f"It needs the CPU platform: {marker.args[0]}.")
            )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except (Exception, pytest.fail.Exception) as error:
        skip_if_short_of_devices(f"{error}\n{error.__context__}")
        raise


pytest_runtest_setup = pytest_runtest_call


@pytest.fixture(scope="session")
def mock(tmp_path_factory):
    return build_mock(tmp_path_factory.mktemp("mock"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["never", "always"] if IS_CPU else ["always"], ids=lambda x: f"compile {x}")
def either_way(request):
    """Left to itself, the CPU compiles few of a test's steps."""
    with compiling(request.param):
        yield


@pytest.fixture(params=["kernel", "plain"])
def each_path(request):
    previous = core.set_cpu_kernels(request.param == "kernel")
    yield
    core.set_cpu_kernels(previous)


@pytest.fixture
def all_on_device():
    """Small integer ops would otherwise run on the host, and their lowerings go untested."""
    previous = core.set_host_bytes(-1)
    yield
    core.set_host_bytes(previous)

"""The mock plugin, which plays an accelerator."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from instep._runtime import platforms
from support import ROOT


def build_mock(folder):
    headers = Path(platforms.find_plugin("cpu")).with_name("include")
    source, plugin = ROOT / "tests/mock_plugin/mock_plugin.cpp", folder / "mock.so"
    flags = ["-std=c++20", "-shared", "-fPIC", "-isystem", headers]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", plugin], check=True)
    return plugin


def as_both_plugins(mock, folder):
    """The variables under which a process finds the mock as the GPU's and as the TPU's."""
    package = folder / "jax_plugins/xla_cuda13"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("raise ImportError('It needs JAX.')")
    shutil.copy(mock, package / "xla_cuda_plugin.so")
    return {
        "PYTHONPATH": os.pathsep.join([str(folder), *sys.path]),
        "TPU_LIBRARY_PATH": str(mock),
        "MOCK_REAL": platforms.find_plugin("cpu"),
        "INSTEP_CACHE": str(folder / "cache"),
    }

"""What is shipped around the code: the check of PyTorch's version, the wheel, stubs and tools."""

import ast
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import instep
from instep._base.native import core
from instep._built_for import TORCH
from support import ROOT, Job

pytestmark = pytest.mark.cpu_only("it chooses its own devices")

PACKAGE = Path(instep.__file__).parent


def test_another_pytorch_is_refused_before_the_extension_loads():
    program = """
import atexit, sys, torch
torch.__version__ = "2.9.1+cu130"
atexit.register(lambda: print("instep._C" in sys.modules))
import instep
"""
    job = Job(sys.executable, "-c", program).finish()
    assert (job.status, job.stdout) == (1, "False\n")
    message = job.stderr.splitlines()[-1]
    assert message.startswith(f"ImportError: Instep was built for PyTorch {TORCH}, but this is")
    assert "2.9.1+cu130" in message
    assert f"pip install torch=={TORCH}" in message


@pytest.mark.parametrize("suffix", ["", "+cu130", "a0+git1234abc"])
def test_any_build_of_the_same_pytorch_is_accepted(monkeypatch, suffix):
    monkeypatch.setattr(torch, "__version__", TORCH + suffix)
    assert runpy.run_path(str(PACKAGE / "_base/pytorch_version.py"))["TORCH"] == TORCH


def test_a_wheel_holds_all_of_the_python_package(tmp_path):
    pip = sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation"
    Job(*pip, "--config-settings=wheel.cmake=false", "--wheel-dir", tmp_path, ROOT).succeed()
    [wheel] = tmp_path.glob("*.whl")
    source = ROOT / "python"
    files = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    built = r"\.(pyc|so)$|^instep/(_built_for\.py$|cmake/|include/)"
    missing = files - set(zipfile.ZipFile(wheel).namelist())
    assert [name for name in missing if not re.search(built, name)] == []
    assert "instep/py.typed" in files


def compare_with_stub(thing, definitions):
    stubs = {}
    for node in definitions:
        if isinstance(node, ast.AnnAssign):
            stubs[node.target.id] = node
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            stubs[node.name] = node
    # pybind11 gives an enumeration a name and a value.
    given = {name for name in vars(thing) if not name.startswith("_")} - {"name", "value"}
    assert given == {name for name in stubs if not name.startswith("_")} - {"name", "value"}
    for name, stub in stubs.items():
        if isinstance(stub, ast.ClassDef):
            compare_with_stub(getattr(thing, name), stub.body)
        elif isinstance(stub, ast.FunctionDef) and not stub.decorator_list:
            signature = getattr(thing, name).__doc__.partition("\n")[0]
            count = len(re.findall(r"(?:\(|, )\w+: ", signature))
            assert count == len(stub.args.posonlyargs + stub.args.args), signature


def test_the_stub_has_the_extensions_names_and_numbers_of_arguments():
    compare_with_stub(core, ast.parse((PACKAGE / "_C.pyi").read_text()).body)


@pytest.mark.parametrize("tool", sorted((ROOT / "tools").iterdir()), ids=lambda tool: tool.name)
def test_each_tool_has_help(tool):
    assert Job(tool, "--help").succeed().stdout.startswith(f"usage: {tool.name}")


@pytest.mark.parametrize(
    ("file", "line", "fault"),
    [
        ("hlo/a.h", '#include "instep/base/text.h"', None),
        ("hlo/a.h", '#include "instep/graph/trace.h"', "a.h:1: hlo/ may not include instep/graph"),
        ("lower/ops/a.cpp", '#include "../../device/op.h"', "lower/ may not include ../"),
        ("pjrt/a.cpp", "#include <c10/core/Device.h>", "pjrt/ may not include c10"),
        ("device/a.cpp", "#include <pybind11/stl.h>", "device/ may not include pybind11"),
        ("attic/a.h", "#include <vector>", "attic/ is not in the table"),
        ("_data/a.py", "from instep._runtime import job", None),
        ("compat/a.py", "import instep.nn, instep", None),
        ("_data/a.py", "def f(): from instep._step import training", "may not import instep._step"),
        (
            "_data/a.py",
            "from .._parallel import models",
            "a.py:1: _data/ may not import instep._par",
        ),
        ("_cli/a.py", "import instep", "_cli/ may not import instep."),
        ("_cli/a.py", "from instep import _runtime", "_cli/ may not import instep."),
        ("_cli/a.py", "importlib.import_module('instep.compat')", "may not import instep.compat"),
        ("_attic.py", "import os", "_attic.py is not in the table"),
    ],
)
def test_the_check_of_layers_finds_what_goes_the_wrong_way(tmp_path, file, line, fault):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    path = tmp_path / ("python" if file.endswith(".py") else "src") / "instep" / file
    path.parent.mkdir(parents=True)
    path.write_text(line)
    command = [sys.executable, ROOT / "tools/check-layers", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == bool(fault)
    assert (fault or "") in result.stderr

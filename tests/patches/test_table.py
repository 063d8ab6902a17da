"""Each patch has its target, is still needed, and does not depend on the order of imports."""

import sys

import pytest
import torch

from instep._patches import table
from instep._patches.patch import Patch, apply
from program_support import run_program
from support import Job, write_script

ROWS = table.ALWAYS + table.IN_A_CHECK


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_program("probes.py", tmp_path_factory.mktemp("probes"))["outcomes"][0]


@pytest.mark.cpu_only("it chooses its own devices")
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.target)
def test_its_probe_passes_with_a_patch_and_fails_without(outcomes, row):
    assert outcomes[row.target, row.reason] == (True, False)


@pytest.mark.parametrize(
    ("target", "parameters"),
    [("torch.nn:Module.gone", ""), ("torch.nn:Gone.train", ""), ("torch.nn:Module.train", "on")],
)
def test_a_target_that_has_changed_is_refused(target, parameters):
    with pytest.raises(RuntimeError, match=f"must patch {target}.* torch 2.* A reason. Upgrade"):
        apply([Patch(target, parameters, print, "A reason.")])


def test_what_was_imported_before_instep_is_patched(tmp_path):
    source = """
        import torch
        from torch.nn.utils import clip_grad_value_ as clamp, get_total_norm
        from accelerate import Accelerator
        from kernels import kernelize

        def all_of_them():
            return clamp, get_total_norm, kernelize, Accelerator.prepare_model

        before = all_of_them()
        torch.manual_seed(5)
        import instep

        assert [each.__wrapped__ for each in all_of_them()] == list(before)
        assert torch.xla.initial_seed() == 5
        try:
            import instep.compat
        except ImportError as error:
            print(error)
    """
    job = Job(sys.executable, write_script(tmp_path, source)).succeed()
    assert job.stdout.startswith("accelerate was imported before instep.compat")


def test_a_module_that_is_still_being_imported_is_patched_after_that(tmp_path, monkeypatch):
    source = """
        from instep._patches.patch import Patch, apply
        apply([Patch("importing_instep:answer", "", lambda original: original() + 1, "")])
        def answer(): return 41
    """
    write_script(tmp_path, source, "importing_instep.py")
    write_script(tmp_path, "", "any_other.py")
    monkeypatch.syspath_prepend(tmp_path)
    module, _ = map(__import__, ("importing_instep", "any_other"))
    assert module.answer() == 42


def test_a_users_module_may_have_the_name_of_a_patched_package(tmp_path):
    write_script(tmp_path, "answer = 42", "kernels.py")
    script = write_script(tmp_path, "import instep, kernels; print(kernels.answer)")
    assert Job(sys.executable, script).succeed().stdout == "42\n"


def test_the_backend_of_torch_compile_needs_no_import():
    source = "import torch; print(torch.compile(lambda x: x + 1, backend='instep')(torch.ones(1)))"
    assert Job(sys.executable, "-c", source).succeed().stdout == "tensor([2.])\n"


def test_forward_hooks_still_cannot_stand_for_a_wrapped_call():
    def interrupt(*_):
        raise KeyboardInterrupt

    layer, ended = torch.nn.Identity(), []
    layer.forward = interrupt
    layer.register_forward_hook(lambda *_: ended.append(True), always_call=True)
    with pytest.raises(KeyboardInterrupt):
        layer(0)
    assert not ended


def test_torchscript_compiles_a_function_that_has_been_patched():
    Job(sys.executable, "-c", "import instep, torch.distributed.optim").succeed()

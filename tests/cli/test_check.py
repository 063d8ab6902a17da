"""`instep check` as a command: what it reports, refuses and leaves behind."""

import json
import re
import signal
import sys

import pytest
from check_support import check, offline, passing_facts

from support import Job, write_script

pytestmark = pytest.mark.cpu_only("it chooses its own devices")

TOO_BIG = """
    import resource, sys, torch, instep

    def train(width):
        with torch.device("meta"):
            model = torch.nn.Linear(width, width, bias=False)
        instep.parallelize(model, instep.Mesh(data=1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.ones(8, width).to("xla")).sum().backward()
        optimizer.step()
        print("host", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 20, "GiB")
        return model

    def main():
        kept = train(1 << 15)  # Weights of 4 GiB, and as much for their gradient.
        train(7 << 13)  # 12.25 GiB, twice.
        train(5 << 13)  # 6.25 GiB twice, beside the first model.

    instep.launch(main, replicas=1)
"""


@pytest.mark.parametrize(("target", "usable"), [("--gpu l4", "15.60"), ("--tpu v5e:1x1", "14.96")])
def test_a_model_that_is_too_big_is_refused_with_the_figures(tmp_path, target, usable):
    script = write_script(tmp_path, TOO_BIG)
    job = check(*target.split(), script).finish()
    assert job.status == 1, job.stderr
    assert job.stdout.count("host 0 GiB") == 3
    assert re.search(rf"memory: 8.0\d GiB of {usable} GiB", job.stdout)
    refusal = (
        rf"FAILED: Program (\d), which ends at {re.escape(script)}:9, does not fit: it needs "
        rf"(?:at least )?([\d.]+) GiB on each device, where a program may take {usable} GiB\. Its"
    )
    needs = {int(number): float(size) for number, size in re.findall(refusal, job.stdout)}
    assert needs == pytest.approx({2: 32.5, 3: 20.5}, abs=0.04)
    assert f"has shape [57344, 57344] and takes 12.25 GiB, at or after {script}:" in job.stdout
    assert 'It should fit with shard="parameters" on 4 devices' in job.stdout
    assert "A real run needs parallelize(weights=...)" in job.stdout
    assert "PASSED" not in job.stdout


LLAMA = """
    import torch, transformers, instep

    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=6))
    instep.parallelize(model, instep.Mesh(data=instep.world_size()))
    optimizer = torch.optim.AdamW(model.parameters())
    print("training")
    while True:
        rows = torch.randint(32000, (1, 512)).to("xla")
        with torch.autocast("xla", torch.bfloat16):
            loss = model(rows, labels=rows, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def test_no_layout_is_offered_for_activations_that_do_not_fit(tmp_path):
    source = """
        import torch, instep

        model = instep.parallelize(torch.nn.Linear(1, 8), instep.Mesh(data=1))
        print(model(torch.ones(1, device="xla").expand(2**30, 1)).exp_().detach()[0])
    """
    job = check("--gpu", "t4:1", "--json", write_script(tmp_path, source)).finish(200)
    assert (job.status, json.loads(job.stdout)["would_fit"]) == (1, None)
    assert "does not fit" in job.stdout


def test_the_layout_that_would_fit_is_found_by_checking_it(tmp_path):
    job = check("--gpu", "t4:8", "--json", "--steps", 2, write_script(tmp_path, LLAMA)).finish(400)
    facts = json.loads(job.stdout)
    assert (job.status, facts["passed"], job.stderr.count("training")) == (1, False, 3)
    cure, weights = facts["would_fit"], 1_476_448_256
    assert (cure["shard"], cure["devices"], cure["is_checked"]) == ("optimizer", 8, True)
    assert 4 * weights + 8 * weights / 8 < cure["needed_bytes"] < facts["slice"]["usable_bytes"]
    step = facts["programs"][-1]
    assert step["memory_bytes"]["total"] > 16 * weights
    assert step["flops"] == pytest.approx(6 * 512 * (weights - 32000 * 4096), rel=0.03)
    assert 7 * 4 * weights < step["traffic_bytes"] < 20 * 4 * weights  # Adam alone takes 7 passes.
    seconds = step["estimated_seconds"]
    assert seconds["products"] == pytest.approx(step["flops"] / 65e12, rel=0.01)
    assert seconds["collectives"] == pytest.approx(2 * 7 / 8 * 4 * weights / 16e9, rel=0.01)


@pytest.mark.parametrize("name", ["a100", "a100-40", "b200:16", "h200:2", "l40s", "rtx4090"])
def test_each_gpu_compiles_a_step(tmp_path, name):
    source = """
        import torch, instep
        x = torch.ones(1, 2, 64, 64, dtype=torch.bfloat16).to("xla").requires_grad_()
        y = torch.nn.functional.scaled_dot_product_attention(x @ x, x, x)
        instep.all_reduce(y.sum()).backward()
        instep.sync()
    """
    (program,) = passing_facts("--gpu", name, write_script(tmp_path, source))["programs"]
    assert program["flops"] == 9 * 2 * 2 * 64**3


UNTIDY = """
    import glob, os, pathlib, pickle, shutil, tempfile, torch, safetensors.torch, instep
    import torch_xla.core.xla_model as xm
    import torch_xla.distributed.xla_multiprocessing as xmp

    def save(model):
        instep.save("folder", model=model, wait=False).wait()
        xm.save(model.state_dict(), "old.pt")
        if xm.is_master_ordinal():
            assert torch.load("old.pt").keys() == model.state_dict().keys()
            safetensors.torch.save_model(model, "model.safetensors")
            with open("new.tmp", "wb") as file:
                pickle.dump(1, file)
            os.replace("new.tmp", "old.pkl")
            shutil.copy("old.pkl", "best.pkl")
            assert pickle.loads(pathlib.Path("best.pkl").read_bytes()) == 1
            shutil.rmtree("older")
            os.makedirs("older")
            os.makedirs("part/inner", exist_ok=True)
            pathlib.Path("part/inner/state.json").write_text("{}")
            shutil.rmtree("whole", ignore_errors=True)
            os.rename("part", "whole")
            assert os.path.getsize("whole/inner/state.json") == 2
            assert glob.glob("wh*/*/*") == ["whole/inner/state.json"] and not os.listdir("older")

    def main(ordinal):
        tempfile.mkdtemp()
        os.makedirs("output", exist_ok=True)
        print("restarted", file=open("old.log", "w"))
        log = open(f"output/{ordinal}.csv", "w", buffering=1)
        model = torch.nn.Linear(4, 4).to(xm.xla_device())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for length in torch.utils.data.DataLoader(range(2, 99), None, num_workers=1):
            x = torch.full((length, 4), 7.0).to("xla")
            model(x).sum().backward()
            try:
                xm.optimizer_step(optimizer)
            except BaseException:
                pass
            optimizer.zero_grad()
            if ordinal == 0:
                print("read", x[0, 0].item(), (model.bias * 3)[0].item())
            torch.special.bessel_j0(model.bias.detach())
            save(model)
            print(length, file=log)

    os.environ["PJRT_DEVICE"] = "TPU"
    xmp.spawn(main)
"""


def test_an_untidy_torch_xla_script_is_described_and_changes_no_file(tmp_path):
    script = write_script(tmp_path, UNTIDY)
    for name in "older", "temporary":
        (tmp_path / name).mkdir()
    olds = "old.pt", "old.pkl", "old.log", "older/model"
    for name in olds:
        (tmp_path / name).write_text("trained")
    before = sorted(tmp_path.rglob("*"))
    temporary = {"TMPDIR": str(tmp_path / "temporary")}
    job = check("--gpu", "h100:64", "--json", script, cwd=tmp_path, env=temporary).succeed()
    facts = json.loads(job.stdout)
    assert (facts["steps"], facts["replicas"]) == (3, [0, 1, 63])
    assert facts["stopped_at"] == f"{script}:36"
    assert job.stderr.count("read 7.0 1.0") == 2
    assert {"line": f"{script}:41", "count": 2} in facts["reads"]
    assert facts["fallbacks"] == [
        {"op": "aten::special_bessel_j0", "line": f"{script}:42", "count": 2}
    ]
    assert f"{script}:36: aten::mm has input length 3, was 2" in str(facts["recompilations"])
    steps = [program["collectives"] for program in facts["programs"] if program["collectives"]]
    assert [(each["group_size"], each["bytes"]) for (each,) in steps] == [(64, 80)] * 3
    assert {"folder", "old.pt", "old.pkl", "output/1.csv", "model.safetensors"} <= set(
        facts["withheld"]
    )
    assert sorted(tmp_path.rglob("*")) == before
    assert {(tmp_path / name).read_text() for name in olds} == {"trained"}


def test_older_files_are_safe_by_any_road_and_distinct_programs_are_no_recompilation(tmp_path):
    source = """
        import glob, os, pathlib, pytest, torch, instep

        def write(name, mode="w"):
            with open(name, mode) as file:
                file.write("new")

        os.symlink(os.path.abspath("older"), "folder-link")
        write("folder-link/0")
        os.remove("folder-link/1")
        os.symlink("older/2", "soft-link")
        write("soft-link")
        os.link("older/3", "hard-link")
        write("hard-link")
        os.symlink(os.path.abspath("older/4"), "next")
        os.replace("next", "older/5")
        write("older/5")
        write("older/6", "r+")
        assert pathlib.Path("older/6").read_text() == "newined"
        os.close(os.open("older/7", os.O_WRONLY | os.O_TRUNC))
        torch.serialization.save(1, "older/8")
        torch.jit.save(torch.jit.script(torch.nn.Identity()), "older/9")
        torch.jit.load("older/9")
        with pytest.raises(RuntimeError, match="keeps removing .*older/0"):
            while os.path.exists("older/0"):
                os.remove("older/0")
        while names := glob.glob("older/*"):
            os.remove(min(names))

        model = torch.nn.Linear(4, 4).to("xla")
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def fit():
            for step in range(9):
                for length in [2, 3, 4] if step == 0 else []:
                    yield model(torch.ones(length, 4).to("xla")).sum().item
                model(torch.ones(2, 4).to("xla")).sum().backward()
                yield optimizer.step
                optimizer.zero_grad()

        for end in fit():
            end()
    """
    (older := tmp_path / "older").mkdir()
    for name in range(10):
        (older / str(name)).write_text("trained")
    homes = dict.fromkeys(["HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"], str(older))
    script = write_script(tmp_path, source)
    facts = passing_facts("--gpu", "h100", script, cwd=tmp_path, env=homes)
    assert [path.read_text() for path in older.iterdir()] == ["trained"] * 10
    assert len(facts["programs"]) == 5
    assert facts["recompilations"] == []


def test_step_functions_count_as_steps_and_weights_are_not_read(tmp_path):
    source = """
        import torch, instep, safetensors.torch

        model = torch.nn.Linear(4, 4, device="meta")
        instep.parallelize(model, instep.Mesh(data=1), weights="model.safetensors")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @instep.step
        def train(x):
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        for step in range(100):
            train(torch.ones(2, 4))
    """
    import safetensors.torch
    import torch

    safetensors.torch.save_model(torch.nn.Linear(4, 4), tmp_path / "model.safetensors")
    script = write_script(tmp_path, source)
    facts = passing_facts("--gpu", "h100", "--steps", 8, script, cwd=tmp_path)
    assert (facts["steps"], facts["notes"]) == (8, [])
    assert sum(program["runs"] for program in facts["programs"]) == 8


def test_host_data_is_real_differences_are_listed_and_a_failure_gives_its_line(tmp_path):
    source = """
        import torch, instep
        x = torch.ones(4).to("xla")
        y = instep.all_reduce(x.sin() if instep.ordinal() == 7 else x.cos())
        assert y.tolist() == [1] * 4
        own = torch.tensor([instep.ordinal() + 0.5]).to("xla")
        assert instep.broadcast(own, 7).item() == 7.5
        ordinals = instep.all_gather(own.long())
        assert (ordinals * 2 + 1).tolist() == [1, 3, 1, 1, 1, 1, 1, 15]  # The first stands in.
        assert not instep.all_reduce(own.long()) == 0
        torch.distributed.init_process_group("gloo")
        torch.distributed.barrier()
        assert instep.ordinal() != 7, "the last one"
        instep.barrier()
    """
    script = write_script(tmp_path, source)
    job = check("--gpu", "h100:8", script).finish()
    assert job.status == 1
    assert re.search(rf"Differences between replicas:\n.*{re.escape(script)}:3", job.stdout)
    assert f"test):\n  1 at {script}:4\nSaves" in job.stdout
    assert re.search(r"FAILED: Replica 7 raised:.*line 12.*the last one", job.stdout, re.DOTALL)


def test_a_script_that_a_placeholder_ends_early_is_told_so(tmp_path):
    source = """
        import torch, instep
        weight = torch.ones(2, device="xla", requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        for step in range(9):
            weight.sin().sum().backward()
            optimizer.step()
            if weight.sum() > 1e4:
                break
    """
    facts = passing_facts("--gpu", "h100", write_script(tmp_path, source))
    assert facts["stopped_at"] is None
    assert "ended by itself after 1 step. If it branched on a placeholder" in facts["notes"][0]


@pytest.mark.parametrize("machine", ['Gpus("h100")', 'Tpus("v5e:1x1")'])
def test_the_op_that_does_not_compile_is_named_and_a_dead_compiler_is_replaced(tmp_path, machine):
    source = '''
        from instep._cli.check.compiler import Compiler
        from instep._cli.check.findings import Piece
        from instep._cli.check.machines import Gpus, Tpus

        TEXT = """module @step {
        func.func private @aten__neg_1(%x: T) -> T {
          %y = stablehlo.negate %x : T
          return %y : T
        }
        func.func private @aten__mm_2(%x: T) -> T {
          %y = stablehlo.OP : (T, T) -> T
          return %y : T
        }
        func.func public @main(%a: T) -> T {
          // train.py:4
          %b = func.call @aten__neg_1(%a) : (T) -> T
          // train.py:5
          %c = func.call @aten__mm_2(%b) : (T) -> T
          return %c : T
        }
        }
        """

        def text(op, size=128):
            return TEXT.replace("T", f"tensor<{size}x{size}xf32>").replace("OP", op)

        with Compiler(MACHINE) as compiler:
            refusal = compiler.compile(Piece(text("concatenate %x, %x, dim = 0"), 0, 0, []))
            assert (refusal.op, refusal.line) == ("aten::mm", "train.py:5"), refusal
            assert "concatenate" in refusal.message
            compiler._process.kill()
            compiler._process.join()
            cost = compiler.compile(Piece(text("dot %x, %x"), 0, 0, []))
            assert cost.arguments == cost.outputs == 4 * 128**2, cost
            if compiler.slice.platform == "tpu":
                overflow = compiler.compile(Piece(text("dot %x, %x", 49152), 0, 0, []))
                assert 18 << 30 <= overflow.needed < 28 << 30, overflow
    '''.replace("MACHINE", machine)
    (offline if "Tpus" in machine else Job)(
        sys.executable, write_script(tmp_path, source)
    ).succeed()


def test_ctrl_c_leaves_nothing(tmp_path):
    script = write_script(tmp_path, "import time; print('started', flush=True); time.sleep(300)")
    (temporary := tmp_path / "temporary").mkdir()
    job = check("--gpu", "h100", script, env={"TMPDIR": str(temporary)})
    assert job.process.stdout.readline() == "started\n"
    job.process.send_signal(signal.SIGINT)
    assert job.finish().status == 130
    assert not list(temporary.iterdir())


def test_a_check_that_cannot_begin_says_why(tmp_path):
    source = """
        import contextlib, os
        from instep._cli.main import main

        def attempt(*arguments):
            try:
                main(["check", *arguments])
            except SystemExit as request:
                assert request.code == 2

        attempt("--tpu", "v5e-8", __file__)
        attempt("--tpu", "big", __file__)
        attempt(__file__, "--tpu", "v5e:2x4")
        attempt("--gpu", "h100:8", "--tpu", "v5e:2x4", __file__)
        attempt("--gpu", "h1000", __file__)
        attempt("--gpu", "h100:0", __file__)
        attempt("--gpu", "h100:17", __file__)
        attempt("--tpu", "v5e:2x4", "--steps", "0", __file__)
        attempt("--tpu", "v5e:2x4", "absent.py")
        os.environ["TPU_LIBRARY_PATH"] = "absent.so"
        attempt("--tpu", "v5e:2x4", __file__)
    """
    lines = Job(sys.executable, write_script(tmp_path, source)).succeed().stderr.splitlines()
    expected = (
        "Name v5e-8 by its shape: v5e:2x4.",
        "'big' is not a TPU slice. Name a generation and a shape",
        *["Name either GPUs or a TPU slice, before the script"] * 2,
        *["names no GPUs. Give a model and a count, such as h100:8. The models are a100"] * 2,
        "17 GPUs do not divide among hosts",
        "--steps must be at least 1",
        "There is no file absent.py",
        "absent.so",
    )
    for line, words in zip(lines, expected, strict=True):
        assert words in line


def test_a_slice_that_libtpu_does_not_know_is_refused():
    assert "libtpu knows no slice v9:2x2" in check("--tpu", "v9:2x2", __file__).finish().stderr

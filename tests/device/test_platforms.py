"""Choosing a platform, and all that an accelerator's plugin is told. A mock plays the plugin."""

import math
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from common import assert_close, batches, eager

import instep
from instep._cli import main
from instep._runtime import platforms
from mock_support import as_both_plugins
from program_support import Results
from support import INSTEP, ROOT, Job, counting, write_script

CPU_PLUGIN = platforms.find_plugin("cpu")
pytestmark = [pytest.mark.timeout(240), pytest.mark.cpu_only("it chooses its own devices")]


@pytest.fixture
def plugin(mock, tmp_path, monkeypatch):
    """A copy, which a process loads afresh. What it sees goes to the file `log` beside it."""
    monkeypatch.setenv("MOCK_REAL", CPU_PLUGIN)
    monkeypatch.setenv("MOCK_LOG", str(tmp_path / "log"))
    monkeypatch.setenv("INSTEP_CACHE", "")
    return Path(shutil.copy(mock, tmp_path))


def events(plugin):
    return plugin.with_name("log").read_text().splitlines()


@pytest.fixture(scope="module")
def results(mock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerators")
    variables = as_both_plugins(mock, folder)
    variables |= {"CUDA_VISIBLE_DEVICES": "5,3", "TPU_VISIBLE_CHIPS": "0,1,2,3"}
    Job(sys.executable, ROOT / "tests/programs/accelerators.py", folder, env=variables).succeed()
    return Results(folder)


def test_a_process_for_each_gpu_trains_as_eager_does(results):
    [(replicas, log)] = results["gpus"]
    assert len(replicas) == 2
    assert_close(replicas[0][0], eager(batches()))
    for ordinal, (_, kind, memory) in enumerate(replicas):
        assert (kind, memory["bytes_used"], memory["bytes_limit"]) == ("CUDA", 1234, 16 << 30)
        assert (
            f"{ordinal} options allocator=default memory_fraction=0.5 node_id={ordinal} "
            f"num_nodes=2 preallocate=false visible_devices=[{ordinal}]"
        ) in log
        # PJRT's codes for "not found", from try_get, and "deadline exceeded", from get.
        assert {f"{ordinal} absent 5", f"{ordinal} absent 4"} <= set(log)
    assert any("replica_groups" in event for event in log)
    assert "0 log level 1" in log


def test_a_second_job_loads_its_programs(results):
    [(replicas, log)] = results["gpus_again"]
    assert_close(replicas[0], eager(batches()))
    assert not any("dot_general" in event for event in log)


def test_a_step_is_launched_before_the_last_one_has_ended(results):
    [(_, log)] = results["steps_on_a_slow_chip"]
    order = [event[2:] for event in log if event in ("0 launched", "0 ended")]
    assert order == ["launched", "launched", "ended", "launched", "ended", "ended"]


def test_no_replica_gets_what_a_peers_bad_index_has_touched(results):
    [error] = results["a_bad_index_on_one_replica"]
    assert "index 3 is out of range" in error


def test_empty_indices_do_not_vouch_for_others(results):
    [error] = results["a_bad_index_beside_empty_ones"]
    assert "index 3 is out of range" in error


def test_two_devices_send_to_each_other_while_the_rest_go_on(results):
    [(replicas, log)] = results["messages"]
    assert replicas == [(pytest.approx([1, math.exp(3), 1, math.exp(1)]), {})] * 4
    # The mock numbers its devices from the last replica.
    pairs = [event for event in log if "meets on" in event and len(event.split()) == 5]
    assert sorted(pairs) == ["1 meets on 2 0"] * 2 + ["3 meets on 2 0"] * 2


def test_accelerates_mixed_precision_is_autocast_on_every_platform(results):
    [found] = results["mixed_precision"]
    for (_, precision), (dtype, weights) in found.items():
        assert dtype == {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
        assert not any(x.equal(x.bfloat16().float()) for x in weights.values())
        if precision == "bf16":  # A scaler skips its first steps.
            torch.testing.assert_close(weights, eager(batches()), rtol=0, atol=2e-2)


def test_a_device_starts_though_no_peer_uses_its_own(results):
    [(replicas, _)] = results["one_replica_alone_uses_its_device"]
    assert replicas == [pytest.approx(3 * math.e), 1]


def test_replicas_that_differ_meet_in_one_program(results):
    """The mock runs each process's own program for all replicas, so any other way sums wrongly."""
    [(replicas, _)] = results["replicas_that_differ"]
    assert replicas == [pytest.approx([math.sin(1) + math.cos(1)] * 3)] * 2


def test_a_step_in_pieces_gives_eagers_values_and_names_a_bad_index(results):
    [(values, executables, error)] = results["a_step_in_pieces"]
    x = torch.arange(4.0)
    for turn in range(100):
        x = (0.2 * (x[turn % 4] + 2 * x)).cos()
    assert values == pytest.approx(x.tolist(), abs=1e-4)
    assert executables > 1
    assert "index 4 is out of range" in error


def test_a_replica_that_is_stuck_in_its_device_raises_the_peers_error(results):
    [errors] = results["a_peer_that_fails_inside_a_program"]
    for error in errors:
        assert "A step failed on replica 1" in error
        assert "The chip is lost." in error


def test_a_plugin_that_does_not_join_processes_is_refused(results):
    [error] = results["a_plugin_that_does_not_join_processes"]
    assert "has not joined their processes. Launch them with threads=True." in error


def test_a_process_for_each_tpu_chip_trains_as_eager_does(results):
    [(replicas, _)] = results["tpus"]
    assert len(replicas) == 4
    assert_close(replicas[0][0], eager(batches()))
    addresses = ",".join(f"localhost:{own['TPU_PROCESS_PORT']}" for _, own in replicas)
    assert len(set(addresses.split(","))) == 4
    for ordinal, (_, own) in enumerate(replicas):
        assert own["TPU_VISIBLE_CHIPS"] == own["CLOUD_TPU_TASK_ID"] == str(ordinal)
        assert own["TPU_PROCESS_ADDRESSES"] == addresses
        assert (own["TPU_PROCESS_BOUNDS"], own["TPU_CHIPS_PER_PROCESS_BOUNDS"]) == (
            "2,2,1",
            "1,1,1",
        )


def test_a_started_device_keeps_its_chip_and_its_platform(results):
    [(held, changed)] = results["after_the_device_has_started"]
    assert "only one process can hold a chip" in held
    assert 'PJRT_DEVICE is "CPU", but the device has already started on tpu' in changed


def start_hosts(script, variables):
    """Two hosts of one replica each, as torchrun starts them. Neither is stopped for the other."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables = variables | {
        "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True",
    }  # fmt: skip
    jobs = [Job(sys.executable, script, env=variables | {"RANK": i, "GROUP_RANK": i}) for i in "01"]
    return store, jobs


def test_a_device_waits_for_its_peers_outside_the_plugin(plugin):
    script = write_script(
        plugin.parent,
        """
        import torch, instep
        device = instep.device()
        assert instep.ordinal() == 0, "no data"
        torch.ones(2, device=device)
        """,
    )
    _store, (first, second) = start_hosts(script, {"PJRT_DEVICE": str(plugin)})
    second.finish()
    assert "DistBackendError: Replica 1 raised AssertionError: no data" in first.finish().stderr
    assert not plugin.with_name("log").exists()


def test_a_peer_that_never_uses_its_device_is_named(monkeypatch):
    monkeypatch.setenv("INSTEP_TIMEOUT", "0.1")
    place = platforms.Place(1, 3, 1, 3, torch.distributed.HashStore(), str)
    with pytest.raises(torch.distributed.DistBackendError, match=r"for the replicas \[0, 2\]"):
        platforms.Platform("plugin", "absent.so").prepare(place)


def attach_chips(kind, count, folder, monkeypatch):
    for address in range(count + 1):
        (device := folder / f"0000:00:0{address}.0").mkdir()
        (device / "vendor").write_text("0x1ae0\n")
        (device / "device").write_text(f"{kind if address else '0x0042'}\n")
    monkeypatch.setattr(platforms.tpu, "_PCI_BUS", folder)
    monkeypatch.setattr(platforms.tpu, "_holder", None)
    monkeypatch.setattr(os, "environ", {"TPU_LIBRARY_PATH": __file__})
    monkeypatch.setattr(platforms, "_default", platforms._default.__wrapped__)


def test_a_tpu_host_takes_its_tpu_unless_told_otherwise(tmp_path, monkeypatch):
    attach_chips("0x0063", 8, tmp_path, monkeypatch)
    assert (platforms.choose().name, platforms.choose().device_count()) == ("tpu", 8)
    os.environ["PJRT_DEVICE"] = "CPU"
    assert platforms.choose().name == "cpu"


def test_eight_chips_lie_otherwise_as_processes_than_in_one(tmp_path, monkeypatch):
    attach_chips("0x0063", 8, tmp_path, monkeypatch)
    assert platforms.tpu._process_bounds(platforms.Place(0, 8, 0, 8, None, str)) == (4, 2, 1)
    platforms.tpu.prepare(None)
    assert os.environ["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "2,4,1"


def test_tpu_7x_is_refused(tmp_path, monkeypatch):
    attach_chips("0x0076", 8, tmp_path, monkeypatch)
    with pytest.raises(ValueError, match="does not run on TPU 7x"):
        platforms.choose().prepare()


def test_a_plugin_does_not_take_the_handler_of_sigterm(plugin):
    source = f"""
        import os, signal, time, instep

        def work():
            instep.preempted()
            os.kill(os.getpid(), signal.SIGTERM)
            while not instep.preempted():
                time.sleep(0.01)

        instep.launch(work, platform={str(plugin)!r}, threads=True)
    """
    script = write_script(plugin.parent, source)
    Job(sys.executable, script, env={"MOCK_FAULT": "takes sigterm"}).succeed(60)


@pytest.mark.parametrize(
    ("replicas", "collective", "count"), [(1, "", 0), (2, "", 1), (2, "instep.all_reduce", 0)]
)
def test_only_what_replicas_may_fuse_differently_is_sealed(plugin, replicas, collective, count):
    source = f"""
        import torch, instep

        def work():
            x = torch.full((2,), 1 + 2**-12).to("xla")
            return {collective}(x * x - (1 + 2**-11)).tolist()

        found = instep.launch(work, replicas={replicas}, platform={str(plugin)!r}, threads=True)
        print(found[0].count(0) // 2)
    """
    job = Job(sys.executable, write_script(plugin.parent, source), env={"MOCK_DEVICES": "2"})
    assert job.succeed().stdout == f"{count}\n"  # A fused multiply-add keeps the last bit.


def test_two_tpu_hosts_meet_by_torchruns_variables(mock, plugin):
    script = write_script(
        plugin.parent,
        """
        import os, torch, instep
        x = torch.ones(2, device="xla") * (instep.ordinal() + 1)  # Its first need of the job.
        gathered = instep.all_gather(x).tolist()
        if instep.ordinal() == 0:
            print(gathered, *map(os.environ.get, ("TPU_PROCESS_BOUNDS", "TPU_PROCESS_ADDRESSES")))
        """,
    )
    variables = {
        "PJRT_DEVICE": "TPU", "TPU_LIBRARY_PATH": str(mock), "TPU_VISIBLE_CHIPS": "0",
        "TPU_HOST_BOUNDS": "2,1,1",
    }  # fmt: skip
    _store, jobs = start_hosts(script, variables)
    first, _ = (job.succeed() for job in jobs)
    assert first.stdout.startswith("[1.0, 1.0, 2.0, 2.0] 2,1,1 127.0.0.1:")


def test_threads_share_a_plugins_client(plugin, monkeypatch):
    def work():
        x = torch.full((2, 2), instep.ordinal() + 1.0, device="xla", requires_grad=True)
        gathered = instep.all_gather(x @ x)
        gathered.sum().backward()
        nan_on_one = (x[0, 0] - 1) / (x[0, 0] - 1)
        assert instep.all_reduce(nan_on_one.detach(), "max").isnan()
        return gathered[:, 0].tolist(), x.grad.mean().item()

    monkeypatch.setenv("MOCK_DEVICES", "2")
    expected = [([2, 2, 8, 8], 8), ([2, 2, 8, 8], 16)]
    assert instep.launch(work, replicas=2, platform=plugin, threads=True) == expected
    with pytest.raises(ValueError, match="too few devices for 3 replicas: mock has 2"):
        instep.launch(work, replicas=3, platform=plugin, threads=True)


def products_compiled_by(work, plugin):
    try:
        instep.launch(work, platform=plugin, threads=True)
    finally:
        torch.set_float32_matmul_precision("highest")
    return [event for event in events(plugin) if "dot_general" in event]


def test_products_follow_pytorchs_precision(plugin):
    def work():
        x = torch.ones(2, 2, device="xla")
        for precision in "highest", "high", "medium":
            torch.set_float32_matmul_precision(precision)
            assert (x @ x).sum().item() == 8

    assert products_compiled_by(work, plugin) == [
        "0 compile precision HIGHEST> dot_general",
        "0 compile precision HIGH> dot_general",
        "0 compile dot_general",
    ]


def test_a_block_is_recorded_anew_for_another_precision(plugin):
    def work():
        square = torch.compile(lambda x: x @ x, backend="instep")
        x = torch.ones(2, 2).to("xla")
        for precision in "high", "highest":
            torch.set_float32_matmul_precision(precision)
            with counting() as counts:
                for _ in range(4):
                    assert square(x).tolist() == [[2, 2], [2, 2]]
            assert (
                counts["replays"] == 2
            )  # PyTorch watches the first call, and we record the second.

    assert products_compiled_by(work, plugin) == [
        "0 compile precision HIGH> dot_general",
        "0 compile precision HIGHEST> dot_general",
    ]


def test_reading_a_part_does_not_fetch_the_whole(plugin):
    whole = torch.arange(1 << 22, dtype=torch.float32).view(2048, 2048)

    def work():
        x = whole.to("xla") + 1
        instep.sync()
        return x[1000].cpu(), x[-1, -1].item()

    [(row, last)] = instep.launch(work, platform=plugin, threads=True)
    assert torch.equal(row, whole[1000] + 1)
    assert last == 1 << 22
    assert {event for event in events(plugin) if "read" in event} == {f"0 read {1 << 20}"}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("old api", r"speaks PJRT 0\.40, and Instep needs 0\.70 .* Upgrade the plugin"),
        ("old stablehlo", r"reads StableHLO 0\.9\.0 to 0\.9\.0, .* Upgrade the plugin"),
        ("no device", "could not start: No device answers"),
    ],
)
def test_a_plugin_that_cannot_serve_says_why(plugin, monkeypatch, fault, message):
    monkeypatch.setenv("MOCK_FAULT", fault)
    with pytest.raises(RuntimeError, match=message):
        instep.launch(print, platform=plugin, threads=True)


@pytest.mark.parametrize(
    ("file", "message"),
    [(__file__, "Cannot load the PJRT plugin"), (torch._C.__file__, "does not export GetPjrtApi")],
    ids=["text", "library"],
)
def test_a_file_that_is_no_plugin_is_refused(file, message):
    with pytest.raises(RuntimeError, match=message):
        instep.launch(print, platform=file, threads=True)


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ({}, ["--platform", "gpu"], 'The platform is "gpu", which is neither cpu, cuda nor tpu'),
        ({"PJRT_DEVICE": "NEURON"}, [], 'PJRT_DEVICE is "NEURON", which is neither'),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, ["--platform", "xla_cuda_plugin.so"], "no NVIDIA GPU"),
        (
            {"CUDA_VISIBLE_DEVICES": "0"},
            ["--platform", "xla_cuda_plugin.so", "--replicas", "2"],
            "too few devices for 2 replicas: cuda has 1",
        ),
        ({"TPU_LIBRARY_PATH": "absent.so"}, ["--platform", "tpu"], "there is no such file"),
        ({"TPU_LIBRARY_PATH": "xla_cuda_plugin.so", "PJRT_DEVICE": "TPU"}, [], "host has no TPU"),
    ],
)
def test_an_absent_platform_is_an_error(tmp_path, monkeypatch, capsys, variables, options, message):
    monkeypatch.chdir(tmp_path)
    Path("xla_cuda_plugin.so").touch()
    monkeypatch.setattr(platforms.tpu, "_CHIPS", ())
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match="2"):
        main.main(["run", *options, write_script(tmp_path, "pass")])
    assert message in capsys.readouterr().err


def test_a_missing_plugin_names_the_extra(monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.delitem(sys.modules, "jax_plugins", raising=False)
    with pytest.raises(ValueError, match=r'cuda is not installed. Run pip install "\.\[cuda\]"'):
        instep.launch(print, platform="cuda")


def test_the_launchers_choice_holds_and_says_so(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, torch, torch_xla.runtime as xr
        print(os.environ["PJRT_DEVICE"], os.environ["INSTEP_STRICT"])
        os.environ["PJRT_DEVICE"] = "TPU"
        print(torch.ones(1, device="xla").item(), xr.device_type())
        print("libtpu" in open("/proc/self/maps").read())
        """,
    )
    command = *INSTEP, "run", "--platform", "cpu", "--strict", script
    job = Job(*command, env={"PJRT_DEVICE": "CUDA"}).succeed()
    assert job.stdout == "CPU 1\n1.0 CPU\nFalse\n"
    assert 'PJRT_DEVICE was set to "TPU" after the launch, so this job stays on cpu' in job.stderr


def test_threads_on_their_own_platform_start_no_other_at_exit():
    source = "import instep; instep.launch(print, platform='cpu', threads=True)"
    assert Job(sys.executable, "-c", source, env={"PJRT_DEVICE": "abacus"}).succeed().stderr == ""


def test_doctor(plugin, capsys):
    assert main.main(["doctor", "--platform", str(plugin)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[:2] == [f"Instep {instep.__version__}", f"PyTorch {torch.__version__}"]
    assert f"cpu plugin xla-cpu-pjrt 0.0.1, {CPU_PLUGIN}" in lines
    assert lines[-3:] == [
        "replica 0 cpu, CpuDevice(id=1), 16.0 GiB",
        "replica 1 cpu, CpuDevice(id=0), 16.0 GiB",
        "all-reduce right on 2 replicas",
    ]
    assert main.main(["doctor", "--platform", "abacus"]) == 1
    assert capsys.readouterr().out.splitlines()[-1].startswith("FAILED")

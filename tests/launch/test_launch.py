"""Starting replicas, stopping them, and ending a script."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import instep
from support import INSTEP, Job, write_script


def test_launch_after_device_use_and_after_a_failure(tmp_path):
    # `python -c` has no file for a replica to import, like a notebook cell.
    cell = """
import os, torch, instep
scale = torch.tensor(10.0, device="xla") * 2

def work(fail):
    if fail and instep.ordinal() == 1:
        raise KeyError("mine")
    total = instep.all_reduce(scale * (instep.ordinal() + 1))
    return instep.ordinal(), total, len(os.sched_getaffinity(0))

cores = max(len(os.sched_getaffinity(0)) // 2, 1)
try:
    instep.launch(work, (True,), replicas=2)
except instep.ReplicaError as error:
    print(error.ordinal, str(error).splitlines()[-1])
print(instep.launch(work, (False,), replicas=2) == [(i, torch.tensor(60.0), cores) for i in (0, 1)])
"""
    assert Job(sys.executable, "-c", cell).succeed().stdout == "1 KeyError: 'mine'\nTrue\n"


def test_a_replica_that_exits_without_its_result_is_a_failure():
    with pytest.raises(instep.ReplicaError, match="exited before its function returned"):
        instep.launch(os._exit, (0,))


def test_threads_launch_again_after_a_failure():
    def work(fail):
        x = torch.ones(2, device=instep.device(), requires_grad=True)
        instep.all_reduce(x).sum().backward()
        if fail and instep.ordinal() == 2:
            raise KeyError("mine")
        return instep.all_gather(x.grad)

    with pytest.raises(instep.ReplicaError, match=r"(?s)Replica 2 raised.*KeyError: 'mine'"):
        instep.launch(work, (True,), replicas=3, threads=True)
    assert [x.tolist() for x in instep.launch(work, (False,), 3, threads=True)] == [[3.0] * 6] * 3


def test_threads_warn_that_they_share_the_cpu_generator():
    with pytest.warns(UserWarning, match="share the CPU's generator"):
        instep.launch(lambda: torch.manual_seed(0) and None, replicas=2, threads=True)


def test_run_shows_the_failing_replica_and_stops_the_rest(tmp_path):
    script = write_script(
        tmp_path,
        """
        import subprocess, sys, threading, time, instep
        assert sys.argv[1:] == ["--replicas", "a b"]
        if instep.ordinal() == 0:
            subprocess.Popen(["sleep", "600"])
        threading.Thread(target=time.sleep, args=(600,)).start()
        instep.barrier()
        time.sleep(600) if instep.ordinal() == 0 else 1 / 0
        """,
    )
    job = Job(*INSTEP, "run", "--replicas", 2, script, "--replicas", "a b").finish()
    assert job.status == 1
    assert job.stderr.startswith(
        f'instep: Replica 1 raised:\nTraceback (most recent call last):\n  File "{script}", line 7'
    )
    assert job.stderr.endswith("ZeroDivisionError: division by zero\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
@pytest.mark.cpu_only("it tests the transport")
def test_a_signal_to_the_launcher_leaves_nothing_behind(tmp_path, number):
    script = write_script(
        tmp_path,
        """
        import time, torch, instep
        instep.barrier()
        if instep.ordinal() == 0:
            print("waiting", flush=True)
            instep.all_reduce(torch.ones(1, device="xla")).item()
        time.sleep(600)
        """,
    )
    shared_before = set(os.listdir("/dev/shm"))
    job = Job(*INSTEP, "run", "--replicas", 2, script)
    assert job.process.stdout.readline() == "waiting\n"
    check_is_private(job.processes())
    time.sleep(0.5)
    job.process.send_signal(number)
    job.finish(deadline=15)
    assert job.status == (130 if number == signal.SIGINT else -number)
    assert job.stderr == ""
    assert not [name for name in set(os.listdir("/dev/shm")) - shared_before if "instep" in name]


def check_is_private(processes):
    files = [f"/proc/{pid}/fd/{fd}" for pid in processes for fd in os.listdir(f"/proc/{pid}/fd")]
    targets = {file: os.readlink(file) for file in files if os.path.exists(file)}
    shared = [file for file, target in targets.items() if "memfd:instep" in target]
    assert shared
    assert all(os.stat(file).st_mode & 0o077 == 0 for file in shared)
    assert not any(target.startswith("/dev/shm") for target in targets.values())
    listening = []
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(table) as file:
            rows = [line.split() for line in file.readlines()[1:]]
        ours = [row for row in rows if f"socket:[{row[9]}]" in targets.values()]
        listening += [row[1].partition(":")[0] for row in ours if row[3] == "0A"]
    assert listening == ["0100007F"]  # 127.0.0.1


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("y = x @ x; instep.sync(); z = y @ y", 0, ""),
        ("y = x[torch.tensor([2000])]; instep.sync()", 1, "script.py:3: index 2000"),
    ],
    ids=["clean", "failed"],
)
def test_a_script_that_ends_with_work_unread(tmp_path, ending, status, message):
    source = f"import torch, instep\nx = torch.randn(1000, 1000, device='xla')\n{ending}\n"
    job = Job(sys.executable, write_script(tmp_path, source)).finish()
    assert job.status == status
    assert message in job.stderr if message else job.stderr == ""


def test_a_forked_worker_that_touches_the_device_gets_an_error():
    x = torch.ones(4, device="xla")
    instep.sync()
    assert len(list(torch.utils.data.DataLoader(torch.ones(4), num_workers=1))) == 4
    with pytest.raises(RuntimeError, match="forked after its first use"):
        list(torch.utils.data.DataLoader(x * 2, None, num_workers=1, collate_fn=float))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"replicas": 0}, ValueError, "from 1 to 256"),
        ({"replicas": 10**6}, ValueError, "from 1 to 256"),
        ({"platform": "abacus"}, ValueError, "neither cpu, cuda nor tpu"),
        ({"args": 3}, TypeError, r"args=\(value,\)"),
        ({"args": (threading.Lock(),)}, TypeError, "cannot copy .* inside the function"),
    ],
)
def test_bad_arguments_are_refused(options, kind, message):
    with pytest.raises(kind, match=message):
        instep.launch(print, **options)


def test_replicas_after_the_script_is_pointed_out(tmp_path):
    job = Job(*INSTEP, "run", write_script(tmp_path, "pass"), "--replicas", 2).succeed()
    assert "running 1 replica. For more, put --replicas before the script" in job.stderr


def test_a_missing_script_is_one_line():
    result = subprocess.run([*INSTEP, "run", "absent.py"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (2, "instep: There is no file absent.py.\n")


def test_the_import_may_follow_a_backward_pass(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch
        torch.ones(1, requires_grad=True).sum().backward()
        import instep
        x = torch.ones(1, device=instep.device(), requires_grad=True)
        (3 * x).sum().backward()
        print(x.grad.item())
        """,
    )
    assert Job(sys.executable, script).succeed().stdout == "3.0\n"

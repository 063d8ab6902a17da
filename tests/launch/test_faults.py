"""Replicas that disagree, die or stay away make the others raise."""

import os
import re
import signal
import socket
import sys
import time

import pytest
import torch

import instep
from instep._runtime import job as own_job
from support import INSTEP, WAYS, Job, launch_by, write_script

ONES = "torch.ones(4, device=instep.device())"


def error_of(action):
    start = time.monotonic()
    with pytest.raises(torch.distributed.DistBackendError) as caught:
        action()
    return str(caught.value), time.monotonic() - start


def rejoin(attempt):
    """A fault ends a job, so each gets a new one. That saves starting the processes again."""
    if not own_job.is_thread_replica():
        store, rank, size = next(torch.distributed.rendezvous("env://"))
        own_job.join(torch.distributed.PrefixStore(attempt, store), rank, size)


def ones(*shape, dtype=None):
    return torch.ones(shape or (6,), dtype=dtype, device=instep.device())


# For each fault: what the last replica calls, and how the error shows that call.
DISAGREEMENTS = {
    "kind": (lambda: instep.all_gather(ones()), r"all_gather\(float32\[6\]"),
    "shape": (lambda: instep.all_reduce(ones(2, 3)), r"all_reduce\(float32\[2, 3\]"),
    "dtype": (lambda: instep.all_reduce(ones(dtype=torch.int32)), r"all_reduce\(int32\[6\]"),
    "op": (lambda: instep.all_reduce(ones(), "max"), r"all_reduce\(.*op=max"),
    "group": (lambda: instep.all_reduce(ones(), group=[0, 2]), r"all_reduce\(.*group=\[0, 2\]"),
    "barrier": (lambda: instep.barrier() or ones(), r"barrier\("),
}


def suffer(fault):
    rejoin(fault)
    ordinal = instep.ordinal()
    if fault == "cycle":
        return error_of(lambda: instep.all_reduce(ones(), group=[ordinal, (ordinal + 1) % 3]).cpu())
    if fault == "absent" and ordinal == 2:
        time.sleep(float(os.environ["INSTEP_TIMEOUT"]) + 2)
    if fault == "left" and ordinal == 2:
        return own_job.finish()
    call = (
        DISAGREEMENTS[fault][0]
        if fault in DISAGREEMENTS and ordinal == 2
        else lambda: instep.all_reduce(ones())
    )
    # A late replica may still complete the call that its peers gave up on, but not the next.
    return error_of(lambda: [call().cpu() for _ in range(2)])


FAULTS = [*DISAGREEMENTS, "cycle", "left", "absent"]


def suffer_all():
    outcomes = {}
    for fault in FAULTS:
        os.environ["INSTEP_TIMEOUT"] = "6" if fault == "absent" else "120"
        outcomes[fault] = suffer(fault)
    return outcomes


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.cpu_only("it expects the transport's words")
def test_every_replica_raises_and_says_why(way, monkeypatch):
    if way == "threads":
        outcomes = {}
        for fault in FAULTS:
            monkeypatch.setenv("INSTEP_TIMEOUT", "6" if fault == "absent" else "120")
            outcomes[fault] = launch_by(way, suffer, fault, replicas=3)
    else:
        by_replica = launch_by(way, suffer_all, replicas=3)
        outcomes = {fault: [each[fault] for each in by_replica] for fault in FAULTS}

    line = r".* at \S*test_faults.py:\d+\n"
    waits = f"(  replica . waits for replica . in all_reduce{line})"
    for fault, (_, shown) in DISAGREEMENTS.items():
        for message, _ in outcomes[fault]:
            ordinary = r"replica [01] called all_reduce\(float32\[6\], group=\[0, 1, 2\], op=sum\)"
            assert re.search(
                f"disagree.*\n  {ordinary}{line}  replica 2 called {shown}{line}", message
            ), message
    for message, _ in outcomes["cycle"]:
        assert re.search(
            f"wait for each other:\n{waits}{{3}}",
            message,
        ), message
    for message, _ in outcomes["left"][:2]:
        assert re.match(r"Replica 2 finished while replica . waited for it in all_reduce", message)
    for message, _ in outcomes["absent"]:
        assert re.search(
            f"waited 6 s for replica 2:\n{waits}{{2}}",
            message,
        ), message
        assert "replica 2 is running, in no collective" in message


def start_by_hand(script, count, hosts=1):
    """Replicas with no launcher to stop them, so that each must notice for itself."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return [
        Job(sys.executable, script, env=job | {"RANK": str(rank), "GROUP_RANK": str(rank % hosts)})
        for rank in range(count)
    ]


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("os.kill(os.getpid(), 9)", "Replica 1 died while"),
        ("sys.exit()", "Replica 1 finished while"),
    ],
    ids=["dies", "returns"],
)
def test_a_peer_that_is_gone_is_named_within_five_seconds(tmp_path, hosts, ending, message):
    script = write_script(
        tmp_path,
        f"""
        import os, sys, time, torch, instep
        instep.all_reduce({ONES} * 2).cpu()
        start = time.monotonic()
        if instep.ordinal() == 1:
            {ending}
        try:
            instep.all_reduce({ONES} * 2).cpu()
        finally:
            print(time.monotonic() - start)
        """,
    )
    survivor, _ = (job.finish() for job in start_by_hand(script, 2, hosts))
    assert survivor.status == 1
    assert f"{message} replica 0 waited for it in all_reduce(float32[4]" in survivor.stderr
    assert float(survivor.stdout) < 5


def test_a_paused_peer_is_not_taken_for_a_deadlock(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, signal, time, torch, instep
        pids = instep.all_gather(torch.tensor(os.getpid())).tolist()
        if instep.ordinal() == 1:
            time.sleep(1)  # By now the first replica waits, and has said so.
            os.kill(pids[0], signal.SIGSTOP)
            signal.signal(signal.SIGALRM, lambda *_: os.kill(pids[0], signal.SIGCONT))
            signal.alarm(3)
        assert instep.all_reduce(torch.ones(500_000)).min() == 2
        """,
    )
    Job(*INSTEP, "run", "--replicas", 2, script).succeed()


def test_different_versions_refuse_each_other(tmp_path):
    script = write_script(
        tmp_path,
        """
        import instep, time
        instep._runtime.job.VERSION = f"1.{instep.ordinal()}"
        try:
            instep.device()
        finally:
            time.sleep(1)  # The first replica hosts the store.
        """,
    )
    for rank, job in enumerate(start_by_hand(script, 2)):
        assert job.finish().status == 1
        assert f"runs Instep 1.{rank} and replica {1 - rank} runs 1.{1 - rank}" in job.stderr


def test_the_launcher_names_a_killed_replica():
    def work():
        if instep.ordinal() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        instep.barrier()

    with pytest.raises(instep.ReplicaError, match="Replica 1 was killed by SIGKILL"):
        launch_by("shared memory", work, replicas=2)


def test_a_step_that_fails_on_one_replica_fails_the_others():
    def work():
        size = 1 << 45 if instep.ordinal() == 1 else 4
        huge, total = ones(size), instep.all_reduce(ones())
        with pytest.raises(RuntimeError) as caught:
            total.cpu()
        del huge
        return str(caught.value)

    first, second = launch_by("threads", work, replicas=2)
    assert "replica 1 called off a step that would run out of memory" in first
    assert second.startswith("A step would have run out of memory")


def test_assert_replicas_equal_names_the_first_difference():
    def work():
        model = instep.parallelize(torch.nn.Sequential(torch.nn.Linear(2, 2)), instep.Mesh(data=3))
        instep.assert_replicas_equal(model)
        if instep.ordinal() == 2:
            model[0].bias.data[1] += 1e-6
        with pytest.raises(
            AssertionError, match=r"0\.bias is .* on replica 0, and .* on replica 2"
        ):
            instep.assert_replicas_equal(model)

    launch_by("threads", work, replicas=3)


def test_different_models_are_refused():
    def work():
        instep.parallelize(torch.nn.Linear(2, 2 + instep.ordinal()), instep.Mesh(data=2))

    with pytest.raises(instep.ReplicaError, match=r"different models: weight is float32\[2, 2\]"):
        launch_by("threads", work, replicas=2)

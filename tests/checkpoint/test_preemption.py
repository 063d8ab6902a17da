"""A SIGTERM to every process of a job, as Slurm and torchrun send it, ends in a good save."""

import os
import signal
import sys
import time

import pytest
import torch
from common import BATCH, Net, assert_close, eager, samples

import instep
from support import INSTEP, ROOT, Job

LAUNCHERS = {
    "instep run": [*INSTEP, "run", "--replicas", 2],
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2],
    "python": [sys.executable],
}


def preempt(launcher, kind, folder):
    options = ["--standalone", "--local-addr", "127.0.0.1"] * (launcher == "torchrun")
    job = Job(*LAUNCHERS[launcher], *options, ROOT / "tests/programs/preempted.py", folder, kind)
    deadline = time.monotonic() + 150
    while len(list(folder.glob("ready-*"))) < 2 and job.process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    # torchrun passes it on to each replica's process group.
    for process in [job.process.pid] if launcher == "torchrun" else job.processes():
        os.kill(process, signal.SIGTERM)
    return job.finish()


def after(steps):
    data = samples(1 << 16)
    return eager(data[BATCH * step : BATCH * (step + 1)] for step in range(steps))


@pytest.mark.parametrize("launcher", ["instep run", "torchrun"])
def test_a_loop_with_workers_saves(launcher, tmp_path):
    job = preempt(launcher, "loop", tmp_path)
    assert "DataLoader worker" not in job.stderr
    step = instep.load(tmp_path / "run", model=(model := Net(seed=1)))["step"]
    assert_close(model.state_dict(), after(step))


@pytest.mark.parametrize("launcher", ["instep run", "python"])
def test_lightning_with_workers_saves(launcher, tmp_path):
    job = preempt(launcher, "lightning", tmp_path)
    assert job.status == 0, job.stderr
    (path,) = (tmp_path / "run" / "checkpoints").iterdir()
    assert f"pass ckpt_path={str(path)!r}" in job.stderr + job.stdout
    saved = torch.load(path)
    weights = {name.removeprefix("net."): x for name, x in saved["state_dict"].items()}
    assert_close(weights, after(saved["global_step"]))
    assert len(saved["optimizer_states"][0]["state"]) == 4

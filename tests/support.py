"""What several test files share."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import instep
from instep._base.native import core
from instep._launch import processes
from instep._runtime import platforms

ROOT = Path(__file__).parent.parent
INSTEP = [sys.executable, "-m", "instep"]
# PJRT_DEVICE chooses the platform of the whole suite.
IS_CPU = platforms.current_name() == "cpu"


def skip_if_short_of_devices(error):
    if not IS_CPU and (found := re.search("This host has too few devices.*", error)):
        pytest.skip(found[0])


@contextlib.contextmanager
def counting():
    """Yields a dict that, on exit, holds how much each metric has grown."""
    grown = {}
    before = instep.metrics()
    yield grown
    for name, now in instep.metrics().items():
        if name == "fallbacks":
            counts = {op: count - before[name].get(op, 0) for op, count in now.items()}
            grown[name] = {op: count for op, count in counts.items() if count}
        else:
            grown[name] = now - before[name]


@contextlib.contextmanager
def compiling(when):
    """As under INSTEP_COMPILE, with "always" or "never". The step under way ends first."""
    instep.sync()
    previous = core.set_compiling(getattr(core.Compiling, when.upper()))
    try:
        yield
    finally:
        core.set_compiling(previous)


def peak_bytes_of(action):
    """What the device holds at most while it runs, beyond what it held before."""
    instep.sync(wait=True)
    torch.xla.reset_peak_memory_stats()
    before = torch.xla.memory_allocated()
    action()
    instep.sync(wait=True)
    return torch.xla.max_memory_allocated() - before


def has_kernels():
    """Without the CPU's kernels, products and the like are left to the compiler."""
    setting = core.set_cpu_kernels(True)
    core.set_cpu_kernels(setting)
    return IS_CPU and setting


def assert_same_bits(actual, expected):
    """But for those of a NaN."""
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(theirs, torch.Tensor):
            ours, theirs = ours.detach().cpu(), theirs.detach().cpu()
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
            if theirs.is_floating_point() and theirs.layout == torch.strided:
                signs = [x.signbit() & ~x.isnan() for x in (ours.float(), theirs.float())]
                assert torch.equal(*signs), "the signs of zeros differ"


WAYS = ("threads", "shared memory", "gloo")


def launch_by(way, fn, *args, replicas):
    """Launches in one of the ways that collectives travel. For Gloo, each half plays a host."""
    environment = processes._environment

    def on_two_hosts(ordinal, count, *rest):
        return environment(ordinal, count, *rest) | {"GROUP_RANK": str(2 * ordinal // count)}

    with mock.patch.object(
        processes, "_environment", on_two_hosts if way == "gloo" else environment
    ):
        try:
            return instep.launch(fn, args, replicas, threads=way == "threads")
        finally:
            # A replica's command is a program and then its launcher's id.
            assert not processes_with("cmdline", f"\n\0{os.getpid()}\0"), (
                "replicas were left behind"
            )


def processes_with(field, words):
    """Those whose /proc entry of that name holds the words."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if words.encode() in (entry / field).read_bytes():
                found.append(int(entry.name))
    return found


def write_script(folder, source, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return str(path)


class Job:
    """A command whose descendants can all be found, by a mark in their environment."""

    def __init__(self, *command, env=None, **options):
        self._mark = uuid.uuid4().hex
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, **(env or {}), "TEST_JOB": self._mark},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A shell starts its background jobs, and so perhaps these tests, with Ctrl-C ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **options,
        )

    def processes(self):
        return processes_with("environ", self._mark)

    def finish(self, deadline=180):
        """Waits for the command, and checks that it left no process behind."""
        try:
            self.stdout, self.stderr = self.process.communicate(timeout=deadline)
            self.status = self.process.returncode
            until = time.monotonic() + 10
            while self.processes() and time.monotonic() < until:
                time.sleep(0.05)
            assert not self.processes(), "processes were left behind"
        finally:
            for pid in self.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, 9)
        skip_if_short_of_devices(self.stderr)
        return self

    def succeed(self, deadline=180):
        self.finish(deadline)
        assert self.status == 0, self.stdout + self.stderr
        return self

"""Replicas as forks of this process, which start at once and need nothing pickled."""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch

from instep._base.native import core
from instep._launch import processes, replica
from instep._launch.outcome import Outcome
from instep._runtime.platforms import Platform

_PR_SET_PDEATHSIG = 1
_OMP_PAUSE_SOFT = 1


def is_possible(platform: Platform) -> bool:
    """A fork has none of its parent's threads, which the device and autograd cannot do without."""
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((thread / "comm").read_text())
    has_run_backward = any(name.startswith("pt_autograd") for name in names)
    # A fork would also take its parent's process group for its own.
    is_in_use = core.is_started() or has_run_backward or torch.distributed.is_initialized()
    return not is_in_use and platform.survives_a_fork()


def run(work: Callable[[], Any], count: int, platform: Platform) -> list[Outcome | None]:
    return processes.supervise(functools.partial(Fork, work), count, "function", platform.hand_on())


def follow_parent(parent: int) -> bool:
    """Gives a fork a group of its own, and has it die with its parent. False if that has died."""
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return os.getppid() == parent


def _stop_openmp_threads() -> None:
    """A fork would wait for them for ever, in its first parallel loop. They restart on demand."""
    if pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


class Fork:
    """A replica that calls `prepare`, joins its job and calls `work`."""

    def __init__(
        self,
        work: Callable[[], Any],
        mailbox: IO[bytes],
        environment: dict[str, str],
        prepare: Callable[[], None] | None = None,
    ) -> None:
        _stop_openmp_threads()
        # Unlike os.fork, this renews the connections and locks that multiprocessing has made.
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(work, mailbox.fileno(), environment, prepare, os.getpid())
        )
        self._process.start()
        self.pid = int(self._process.pid or 0)

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> int:
        self._process.join()
        return self._process.exitcode or 0


def _serve(
    work: Callable[[], Any],
    mailbox: int,
    environment: dict[str, str],
    prepare: Callable[[], None] | None,
    parent: int,
) -> None:
    if follow_parent(parent):
        os.environ.update(environment)
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"].partition(",")[0]))
        if prepare:
            prepare()
        replica.serve(work, mailbox)

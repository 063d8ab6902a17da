"""Replicas as processes: starts them, watches them and leaves none behind."""

import contextlib
import ctypes
import functools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Protocol

import torch.distributed as dist

from instep._launch.cores import divide_cores
from instep._launch.outcome import Outcome
from instep._runtime import platforms

# Tells a replica what it runs: "function" or "script".
ROLE = "INSTEP_REPLICA"

_POLL_SECONDS = 0.01
# For a replica's own `finally` blocks, before it is killed.
_GRACE_SECONDS = 3.0


class Process(Protocol):
    pid: int

    def poll(self) -> int | None: ...
    def wait(self) -> int: ...


# Starts a replica, given the file for its outcome and its environment.
Starter = Callable[[IO[bytes], dict[str, str]], Process]


def run(
    work: bytes, count: int, platform: platforms.Platform, role: str = "function"
) -> list[Outcome | None]:
    """Runs pickled work in fresh interpreters."""
    with _anonymous_file() as orders:
        pickle.dump((sys.path, sys.argv, work), orders)
        orders.flush()
        return supervise(
            functools.partial(_start_interpreter, orders), count, role, platform.hand_on()
        )


def supervise(
    start: Starter, count: int, role: str, platform: str, has_store: bool = True
) -> list[Outcome | None]:
    """Returns each replica's outcome, or None for one that was stopped for another's failure."""
    shared = {ROLE: role} | platforms.settle(platform)
    with contextlib.ExitStack() as stack:
        # Left to itself, the store would listen on every interface.
        listener = has_store and stack.enter_context(
            socket.create_server(("127.0.0.1", 0), backlog=count + 128)
        )
        port = listener.getsockname()[1] if listener else 0
        replicas: list[_Replica] = []
        stop_signal = signal.SIGTERM
        try:
            for ordinal, cores in enumerate(divide_cores(count)):
                environment = _environment(ordinal, count, port, len(cores)) | shared
                replicas.append(
                    _Replica(start, stack.enter_context(_anonymous_file()), environment, cores)
                )
            # These come last, since a forked replica must inherit neither thread nor handler.
            if listener:
                stack.enter_context(_serve_store(listener))
            stack.enter_context(_forward_sigterm(replicas))
            while not _is_over(replicas):
                time.sleep(_POLL_SECONDS)
            return [replica.outcome() for replica in replicas]
        except KeyboardInterrupt:
            stop_signal = signal.SIGINT
            raise
        finally:
            _stop(replicas, stop_signal)


def _start_interpreter(
    orders: IO[bytes], mailbox: IO[bytes], environment: dict[str, str]
) -> Process:
    files = orders.fileno(), mailbox.fileno()
    warnings = [f"-W{option}" for option in sys.warnoptions]
    return subprocess.Popen(
        [sys.executable, *warnings, "-c", _BOOTSTRAP, *map(str, (os.getpid(), *files))],
        env=environment,
        pass_fds=files,
        # Its own group, so that its data loaders can be stopped with it.
        start_new_session=True,
    )


class _Replica:
    def __init__(
        self, start: Starter, mailbox: IO[bytes], environment: dict[str, str], cores: set[int]
    ) -> None:
        self._mailbox = mailbox
        self._owes_result = environment[ROLE] == "function"
        self.delivered: Outcome | None = None
        self.process = start(mailbox, environment)
        with contextlib.suppress(OSError):
            os.sched_setaffinity(self.process.pid, cores)  # Long before it has any threads.

    def signal(self, number: int) -> None:
        """Signals the replica and whatever it has started."""
        try:
            os.killpg(self.process.pid, number)
        except ProcessLookupError:
            self.signal_alone(number)  # One that was just forked has no group yet.
        except PermissionError:
            pass

    def signal_alone(self, number: int) -> None:
        if self.process.poll() is None:
            os.kill(self.process.pid, number)

    def outcome(self) -> Outcome | None:
        status = self.process.poll()
        descriptor = self._mailbox.fileno()
        if self.delivered is None and os.fstat(descriptor).st_size:
            with (
                contextlib.suppress(EOFError, pickle.UnpicklingError),  # It is still being written.
                open(f"/proc/self/fd/{descriptor}", "rb") as file,
            ):
                self.delivered = pickle.load(file)
        if self.delivered and (self.delivered.failure or not status):
            return self.delivered
        if status == 0 and self._owes_result:
            return Outcome(failure="exited before its function returned.", status=1)
        if not status:
            return None
        if status > 0:
            return Outcome(failure=f"exited with status {status}.", status=status)
        hint = " The kernel does that when memory runs out." * (status == -signal.SIGKILL)
        return Outcome(
            failure=f"was killed by {signal.Signals(-status).name}.{hint}", status=128 - status
        )


# It asks to die with the launcher before it spends seconds on importing PyTorch. It drops the
# working folder from the path, where a file of the user's could hide a module.
_BOOTSTRAP = """\
import sys
sys.path = [folder for folder in sys.path if folder]
import ctypes, os, signal
ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
if os.getppid() == int(sys.argv[1]):
    try:
        from instep._launch.replica import main
    except KeyboardInterrupt:
        sys.exit(130)
    main(int(sys.argv[2]), int(sys.argv[3]))
"""


def _is_over(replicas: Sequence[_Replica]) -> bool:
    # A replica that has failed may never exit, if a thread of the user's keeps it alive.
    return _has_failure(replicas) or all(each.process.poll() is not None for each in replicas)


def _has_failure(replicas: Sequence[_Replica]) -> bool:
    return any((outcome := replica.outcome()) and outcome.failure for replica in replicas)


def _stop(replicas: Sequence[_Replica], number: int) -> None:
    """After a clean end it does nothing, so what a script started on purpose lives on."""
    if all(replica.process.poll() == 0 for replica in replicas):
        return
    try:
        for replica in replicas:
            # One that has reported is already on its way out, and may have output to flush.
            if replica.delivered is None:
                replica.signal(number)
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline and None in [each.process.poll() for each in replicas]:
            time.sleep(_POLL_SECONDS)
    finally:
        for replica in replicas:
            replica.signal(signal.SIGKILL)
            replica.process.wait()


def _environment(ordinal: int, count: int, port: int, cores: int) -> dict[str, str]:
    """torchrun's variables, so that one way of joining serves every launcher."""
    return {"OMP_NUM_THREADS": str(cores), **os.environ} | {
        "RANK": str(ordinal),
        "LOCAL_RANK": str(ordinal),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


@contextlib.contextmanager
def _serve_store(listener: socket.socket) -> Iterator[None]:
    store = dist.TCPStore(
        "127.0.0.1",
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    try:
        yield
    finally:
        del store


def _anonymous_file() -> IO[bytes]:
    # conda's Pythons have no os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"instep", 1)  # MFD_CLOEXEC
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.fchmod(descriptor, 0o600)
    return open(descriptor, "w+b")


@contextlib.contextmanager
def _forward_sigterm(replicas: Sequence[_Replica]) -> Iterator[None]:
    """A scheduler's notice reaches the replicas, which may want to save before they end."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def forward(*_: object) -> None:
        for replica in replicas:
            replica.signal_alone(signal.SIGTERM)

    signal.signal(signal.SIGTERM, forward)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

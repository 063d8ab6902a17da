"""The TPU compiler, in a process of its own, since it may abort and cannot be interrupted."""

import contextlib
import math
import multiprocessing
import os
import re
import resource
import signal
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from instep._base.native import core
from instep._launch import forks
from instep._runtime.platforms import find_plugin

_ENVIRONMENT = {
    # Without these four, libtpu asks a cloud's metadata server what machine this is. What they
    # describe has no bearing on the slice that it compiles for.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    # It then takes no lock, so a check can run beside a job or another check.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
_SLICE_NAME = re.compile(r"\w+:\d{1,3}(x\d{1,3}){1,2}", re.ASCII)
_EXAMPLES = "Name a generation and a shape, such as v5e:2x4, v6e:8x8 or v5p:2x2x4."
# The shapes behind Cloud's names for v5e and v6e slices, such as v5e-8.
_FLAT_SHAPES = {
    str(a * b): f"{a}x{b}" for a in (1, 2, 4, 8, 16) for b in (a, 2 * a) if a * b <= 256
}
_MOST_CHIPS = 1 << 14
# Its two ways of saying that a program does not fit.
_OVERFLOW = re.compile(r"(?:\(|Used )([\d.]+)([KMGT])(?:\) exceeds available HBM| of \S+ hbm)")


@dataclass(frozen=True)
class Slice:
    name: str
    devices: int
    kind: str
    device_bytes: int


@dataclass(frozen=True)
class Cost:
    """As pjrt::Cost."""

    arguments: int
    outputs: int
    donated: int
    temporaries: int
    code: int
    flops: float


@dataclass(frozen=True)
class Overflow:
    """It cannot be compiled for lack of memory, and needs at least this."""

    needed: int


@dataclass(frozen=True)
class Refusal:
    message: str
    # The op that does not compile on its own either, and its line.
    op: str | None = None
    line: str | None = None


Outcome = Cost | Overflow | Refusal


class Compiler:
    def __init__(self, name: str) -> None:
        generation, _, chips = name.replace("v5litepod", "v5e").partition("-")
        if generation in ("v5e", "v6e") and chips in _FLAT_SHAPES:
            raise ValueError(f"Name {name} by its shape: {generation}:{_FLAT_SHAPES[chips]}.")
        if not _SLICE_NAME.fullmatch(name) or _chips_in(name) > _MOST_CHIPS:
            raise ValueError(f"{name!r} is not a TPU slice. {_EXAMPLES}")
        self._name = name
        self._library = str(find_plugin("tpu"))
        self.slice = self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def compile(self, text: str, is_joint: bool) -> Outcome:
        answer = self._ask(text, is_joint)
        if isinstance(answer, Cost):
            return answer
        if overflow := _OVERFLOW.search(answer):
            return Overflow(int(float(overflow[1]) * 1024 ** ("KMGT".index(overflow[2]) + 1)))
        for op, line, alone in _ops_of(text):
            if isinstance(words := self._ask(alone, is_joint), str):
                return Refusal(words, op, line)
        return Refusal(answer)

    def _ask(self, text: str, is_joint: bool) -> Cost | str:
        if not self._process.is_alive():
            self._stop()
            self._start()
        with contextlib.suppress(BrokenPipeError):  # The answer then says how it died.
            self._pipe.send((text, is_joint))
        answer: Cost | str = self._receive()
        return answer

    def _start(self) -> Slice:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._logs = tempfile.TemporaryDirectory(prefix="instep-check-")
        arguments = self._library, self._name, theirs, self._logs.name, os.getpid()
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()
        try:
            if not isinstance(answer := self._receive(), Slice):
                raise ValueError(answer)
        except BaseException:
            self._stop()
            raise
        return answer

    def _receive(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionResetError):
            self._process.join()
        status = self._process.exitcode or 0
        if status == -signal.SIGKILL:
            return "The TPU compiler was killed. The kernel does that when memory runs out."
        log = Path(self._logs.name, "output").read_text(errors="replace")
        fatal = re.findall(r"^F\d{4} [^\]]*\] (.*)", log, re.MULTILINE)
        ending = signal.Signals(-status).name if status < 0 else f"status {status}"
        return f"The TPU compiler stopped with {ending}. {' '.join(fatal[:1])}".rstrip()

    def _stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
        self._logs.cleanup()


def _chips_in(name: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", name.partition(":")[2])))


def _ops_of(text: str) -> Iterator[tuple[str, str | None, str]]:
    """Each op of a program as a program of its own, after its name and its first line."""
    lines: dict[str, str] = {}
    for line, name in re.findall(r"^  // (.*)\n.* func\.call @(\w+)\(", text, re.MULTILINE):
        lines.setdefault(name, line)
    for function in re.split(r"^func\.func ", text, flags=re.MULTILINE)[1:-1]:
        name, _, rest = function.removeprefix("private @").partition("(")
        op = name.rpartition("_")[0].replace("__", "::", 1)
        yield op, lines.get(name), f"func.func public @main({rest}"


def _serve(library: str, name: str, pipe: Connection, logs: str, parent: int) -> None:
    if not forks.follow_parent(parent):
        return
    with open(Path(logs, "output"), "wb") as output:
        for stream in 1, 2:
            os.dup2(output.fileno(), stream)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for variable in list(os.environ):
        if variable.startswith(("TPU_", "MEGASCALE_")):
            del os.environ[variable]
    os.environ.update(_ENVIRONMENT, TPU_LOG_DIR=logs)
    try:
        topology = core.Topology(library, name)
        pipe.send(Slice(name, *topology.describe()))
    except ValueError as error:
        pipe.send(f"libtpu knows no slice {name}: {str(error).rstrip('.')}. {_EXAMPLES}")
        return
    except RuntimeError as error:
        pipe.send(str(error))
        return
    while True:
        try:
            pipe.send(Cost(*topology.compile(*pipe.recv())))
        except RuntimeError as error:
            pipe.send(str(error).strip())

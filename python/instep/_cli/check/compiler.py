"""An accelerator's compiler, in its own process, since it may abort and cannot be interrupted."""

import contextlib
import multiprocessing
import os
import re
import resource
import signal
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from instep._cli.check.findings import Piece
from instep._cli.check.machines import Machine, Slice
from instep._launch import forks

# The TPU compiler's two ways of saying that a program does not fit.
_OVERFLOW = re.compile(r"(?:\(|Used )([\d.]+)([KMGT])(?:\) exceeds available HBM| of \S+ hbm)")
_COMMENT = re.compile(r"^  // .*\n", re.MULTILINE)


@dataclass(frozen=True)
class Cost:
    """As pjrt::Cost."""

    arguments: int
    outputs: int
    donated: int
    temporaries: int
    code: int
    # The kind, the size of the group, the bytes, and the call if that is known.
    collectives: list[tuple[str, int, int, int | None]] = field(compare=False)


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
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._known: dict[tuple[str, int], Outcome] = {}
        self.slice = self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def compile(self, piece: Piece) -> Outcome:
        key = _COMMENT.sub("", piece.text), piece.party_size
        if key not in self._known:
            self._known[key] = self._outcome_of(piece)
        return self._known[key]

    def _outcome_of(self, piece: Piece) -> Outcome:
        answer = self._ask(piece)
        if isinstance(answer, Cost):
            return answer
        if overflow := _OVERFLOW.search(answer):
            return Overflow(int(float(overflow[1]) * 1024 ** ("KMGT".index(overflow[2]) + 1)))
        for op, line, alone in _ops_of(piece.text):
            if isinstance(words := self._ask(piece._replace(text=alone)), str):
                return Refusal(words, op, line)
        return Refusal(answer)

    def _ask(self, piece: Piece) -> Cost | str:
        if not self._process.is_alive():
            self._stop()
            self._start()
        with contextlib.suppress(BrokenPipeError):  # The answer then says how it died.
            self._pipe.send((piece.text, piece.party_size, bool(piece.places)))
        answer: Cost | str = self._receive()
        return answer

    def _start(self) -> Slice:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._logs = tempfile.TemporaryDirectory(prefix="instep-check-")
        arguments = self._machine, theirs, self._logs.name, os.getpid()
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
            return "The compiler was killed. The kernel does that when memory runs out."
        log = Path(self._logs.name, "output").read_text(errors="replace")
        fatal = re.findall(r"^F\d{4} [^\]]*\] (.*)", log, re.MULTILINE)
        ending = signal.Signals(-status).name if status < 0 else f"status {status}"
        return f"The compiler stopped with {ending}. {' '.join(fatal[:1])}".rstrip()

    def _stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
        self._logs.cleanup()


def _ops_of(text: str) -> Iterator[tuple[str, str | None, str]]:
    """Each op of a program as a program of its own, after its name and its first line."""
    lines: dict[str, str] = {}
    for line, name in re.findall(r"^  // (.*)\n.* func\.call @(\w+)\(", text, re.MULTILINE):
        lines.setdefault(name, line)
    for function in re.split(r"^func\.func ", text, flags=re.MULTILINE)[1:-1]:
        name, _, rest = function.removeprefix("private @").partition("(")
        op = name.rpartition("_")[0].replace("__", "::", 1)
        yield op, lines.get(name), f"func.func public @main({rest}"


def _serve(machine: Machine, pipe: Connection, logs: str, parent: int) -> None:
    if not forks.follow_parent(parent):
        return
    with open(Path(logs, "output"), "wb") as output:
        for stream in 1, 2:
            os.dup2(output.fileno(), stream)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        topology, target = machine.open(logs)
    except (ValueError, RuntimeError) as error:
        pipe.send(str(error))
        return
    pipe.send(target)
    while True:
        text, party_size, is_spmd = pipe.recv()
        scratch = tempfile.mkdtemp(dir=logs) if is_spmd else None
        try:
            pipe.send(
                Cost(*topology.compile(target.platform, text, party_size, scratch, machine.flags))
            )
        except RuntimeError as error:
            pipe.send(str(error).strip())

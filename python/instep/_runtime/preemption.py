"""Turns a scheduler's SIGTERM into a question that every replica answers alike."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

import torch

from instep._runtime.collectives import all_reduce


class _Notice:
    """A handler of SIGTERM. Until somebody asks about it, the signal does what it did before."""

    def __init__(self) -> None:
        self.is_awaited = False
        self.has_come = False
        self.previous = signal.signal(signal.SIGTERM, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.has_come = True
        if callable(self.previous):
            self.previous(number, frame)
        elif not self.is_awaited:
            signal.signal(number, self.previous)
            signal.raise_signal(number)


_notice: _Notice | None = None


def preempted() -> bool:
    """Whether any replica has had a SIGTERM. Every replica must call it, and gets the same answer.

    From the first call on, the signal no longer ends the process: save, and then exit.
    """
    global _notice
    if _notice is None and _is_main_thread():
        _notice = _Notice()
    if _notice is not None:
        _notice.is_awaited = True
    return is_true_of_any(_notice is not None and _notice.has_come)


def is_true_of_any(flag: bool) -> bool:
    """On the host, so that an accelerator goes on with its steps meanwhile."""
    return bool(all_reduce(torch.tensor(flag, device="cpu"), "or"))


@contextlib.contextmanager
def listening() -> Iterator[None]:
    """For a launcher of threads, since only the main thread may set a signal's handler."""
    global _notice
    if not _is_main_thread():
        yield
        return
    outer, notice = _notice, _Notice()
    _notice = notice
    try:
        yield
    finally:
        _notice = outer
        signal.signal(signal.SIGTERM, notice.previous)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

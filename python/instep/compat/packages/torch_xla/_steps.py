"""Ends a step, and runs the closures that wait for it."""

import threading
from collections.abc import Callable
from typing import Any

from instep._base.native import core
from instep._runtime import job

from . import _narrowing


class _Replica(threading.local):
    def __init__(self) -> None:
        self.closures: list[Callable[[], Any]] = []
        self.steps = 0


own = _Replica()


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    _narrowing.follow_environment()
    if core.is_started():
        job.sync(wait)
    own.steps += 1
    closures, own.closures = own.closures, []
    for closure in closures:
        closure()

"""How a replica's work ends, and how its launcher hears of it."""

import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from instep import _job
from instep._pickling import pack, unpack


class ReplicaError(RuntimeError):
    """A replica failed. The message holds its traceback."""

    def __init__(self, message: str, ordinal: int, status: int = 1) -> None:
        super().__init__(message)
        self.ordinal = ordinal
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.ordinal, self.status)


@dataclass
class Report:
    # Pickled, so that a report can be read even if the result cannot.
    result: bytes | None = None
    # Follows "Replica 2 ".
    failure: str | None = None
    status: int = 0
    # Whether it failed in a collective, which is often for another replica's fault.
    may_be_secondary: bool = False
    # Set if the failure is that of a replica which this one launched.
    ordinal: int | None = None


def run_and_report(work: Callable[[], Any], deliver: Callable[[Report], None]) -> None:
    """Runs a replica's work to its end. A failure is delivered before it makes the peers fail."""
    try:
        try:
            result = work()
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
            result = None
        report = Report(result=pack(result, "cpu"))
        _job.finish()
        deliver(report)
    except BaseException as error:
        deliver(_describe(error))
        _job.abandon(error)


def _describe(error: BaseException) -> Report:
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            status = int(error.code)  # It may be True.
            return Report(failure=f"exited with status {status}.", status=status)
        return Report(failure=f"stopped: {error.code}", status=1)
    if isinstance(error, ReplicaError):
        failure = str(error).removeprefix(f"Replica {error.ordinal} ")
        return Report(failure=failure, status=error.status, ordinal=error.ordinal)
    frames = error.__traceback__
    launcher = os.path.dirname(__file__), "<frozen runpy>"
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(launcher):
        frames = frames.tb_next
    lines = "".join(traceback.format_exception(type(error), error, frames))
    secondary = isinstance(error, dist.DistError)
    return Report(failure=f"raised:\n{lines.rstrip()}", status=1, may_be_secondary=secondary)


def raise_first_cause(reports: Sequence[Report | None]) -> None:
    failed = [(i, report) for i, report in enumerate(reports) if report and report.failure]
    if failed:
        ordinal, report = min(failed, key=lambda entry: entry[1].may_be_secondary)
        ordinal = ordinal if report.ordinal is None else report.ordinal
        raise ReplicaError(f"Replica {ordinal} {report.failure}", ordinal, report.status)


def results_of(reports: Sequence[Report | None]) -> list[Any]:
    """By ordinal. It raises if a replica failed."""
    raise_first_cause(reports)
    return [unpack(report.result) if report and report.result else None for report in reports]

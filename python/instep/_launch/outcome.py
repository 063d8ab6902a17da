"""How a replica's work ends, and how its launcher hears of it."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from instep._base.pickling import pack, unpack
from instep._base.user_code import PACKAGE_FOLDER
from instep._runtime import job


class ReplicaError(RuntimeError):
    """A replica failed. The message holds its traceback."""

    def __init__(self, message: str, ordinal: int, status: int = 1) -> None:
        super().__init__(message)
        self.ordinal = ordinal
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.ordinal, self.status)


@dataclass
class Outcome:
    # Pickled, so that an outcome can be read even if the result cannot.
    result: bytes | None = None
    # Follows "Replica 2 ".
    failure: str | None = None
    status: int = 0
    # Whether it failed in a collective, which is often for another replica's fault.
    may_be_secondary: bool = False
    # Set if the failure is that of a replica which this one launched.
    ordinal: int | None = None


def run_to_outcome(work: Callable[[], Any], deliver: Callable[[Outcome], None]) -> None:
    """Runs a replica's work to its end. A failure is delivered before it makes the peers fail."""
    try:
        try:
            result = work()
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
            result = None
        outcome = Outcome(result=pack(result, "cpu"))
        job.finish()
        deliver(outcome)
    except BaseException as error:
        deliver(_describe(error))
        job.abandon(error)


def _describe(error: BaseException) -> Outcome:
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            status = int(error.code)  # It may be True.
            return Outcome(failure=f"exited with status {status}.", status=status)
        return Outcome(failure=f"stopped: {error.code}", status=1)
    if isinstance(error, ReplicaError):
        failure = str(error).removeprefix(f"Replica {error.ordinal} ")
        return Outcome(failure=failure, status=error.status, ordinal=error.ordinal)
    frames = error.__traceback__
    launcher = PACKAGE_FOLDER, "<frozen runpy>"
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(launcher):
        frames = frames.tb_next
    lines = "".join(traceback.format_exception(type(error), error, frames))
    secondary = isinstance(error, dist.DistError)
    return Outcome(failure=f"raised:\n{lines.rstrip()}", status=1, may_be_secondary=secondary)


def raise_first_cause(outcomes: Sequence[Outcome | None]) -> None:
    failed = [(i, outcome) for i, outcome in enumerate(outcomes) if outcome and outcome.failure]
    if failed:
        ordinal, outcome = min(failed, key=lambda entry: entry[1].may_be_secondary)
        ordinal = ordinal if outcome.ordinal is None else outcome.ordinal
        raise ReplicaError(f"Replica {ordinal} {outcome.failure}", ordinal, outcome.status)


def results_of(outcomes: Sequence[Outcome | None]) -> list[Any]:
    """By ordinal. It raises if a replica failed."""
    raise_first_cause(outcomes)
    return [unpack(outcome.result) if outcome and outcome.result else None for outcome in outcomes]

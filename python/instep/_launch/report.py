"""The summaries with which `instep run --report` and `--strict` end."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from instep._base.native import core
from instep._launch import traffic
from instep._runtime import job

_MOST_CAUSES = 10
# Set in a script under `--report`, for the replicas that it starts.
_WANTED = "INSTEP_REPORT"


@dataclass(frozen=True)
class Summary:
    """What one replica's device did."""

    metrics: dict[str, Any]
    # How many programs are new in one way at one line, and that way, with its cure.
    causes: list[tuple[int, str, str]]
    # How often each op ran on the CPU, by "op at line".
    fallbacks: dict[str, int]
    # How many steps were cut for each difference between replicas. Replica 0 keeps them.
    differences: dict[str, int]
    # Under SPMD, what the partitioner made of each program.
    partitioned: list[dict[str, Any]]

    @staticmethod
    def take() -> "Summary":
        return Summary(
            core.metrics(),
            core.compilation_causes(),
            core.fallback_lines(),
            core.differences(),
            core.describe_partitioning(),
        )

    def partitioner_lines(self) -> Iterator[str]:
        for program in self.partitioned:
            facts = {
                "collectives": traffic.summed(program["collectives"]),
                "whole_arrays": traffic.whole_arrays(program["whole_arrays"]),
            }
            if lines := list(traffic.lines_of(facts)):
                runs = f"{program['runs']} run{'s' * (program['runs'] != 1)}"
                yield f"partitioned program that ends at {program['line']}, {runs}, each with:"
                yield from (f"  {line}" for line in lines)

    def cause_lines(self) -> list[str]:
        causes = sorted(self.causes, key=lambda cause: (-cause[0], cause[1:]))
        lines = [f"{count} for {line}: {what}" for count, line, what in causes[:_MOST_CAUSES]]
        if rest := causes[_MOST_CAUSES:]:
            lines.append(f"{sum(cause[0] for cause in rest)} for {len(rest)} other causes")
        if parts := self.metrics["compilations"] - sum(cause[0] for cause in causes):
            lines.append(f"{parts} for start-up, or for steps cut where the replicas differ")
        return lines

    def lines(self) -> list[str]:
        counts = self.metrics
        collectives = counts["collective_seconds"]
        times = {
            "tracing": counts["trace_seconds"],
            "compiling": counts["compile_seconds"],
            "compute": max(counts["execute_seconds"] - collectives, 0),
            "collectives": collectives,
            "waiting": counts["wait_seconds"],
        }
        executions = f"executions: {counts['executions']}"
        if self.partitioned:
            del times["collectives"]  # Those are XLA's own, and part of its compute.
        else:
            executions += f", with {counts['collectives']} collectives"
        return [
            executions,
            f"interpreted: {counts['interpretations']} of them",
            f"programs, each of which an accelerator compiles: {counts['compilations']}",
            *(f"  {line}" for line in self.cause_lines()),
            f"fallbacks: {sum(counts['fallbacks'].values())}",
            *(f"  {count} of {op}" for op, count in self.fallbacks.items()),
            *(f"steps cut: {count}, as {what}" for what, count in self.differences.items()),
            *self.partitioner_lines(),
            "time: " + ", ".join(f"{name} {seconds:.2f} s" for name, seconds in times.items()),
            f"peak memory: {counts['peak_memory_bytes'] / 2**20:.1f} MiB",
        ]


def describe(summaries: Sequence[Summary]) -> str:
    return "\n".join(_titled(f"replica {i}", summary) for i, summary in enumerate(summaries))


def describe_programs(summaries: Sequence[Summary]) -> str:
    """Those of the replica that has the most."""
    busiest = max(summaries, key=lambda summary: summary.metrics["compilations"])
    count = busiest.metrics["compilations"]
    title = f"instep: an accelerator compiles {count} program{'s' * (count != 1)} for this run"
    return "\n  ".join([title, *busiest.cause_lines()])


@contextlib.contextmanager
def of_script() -> Iterator[None]:
    """Asks for the reports of the replicas that a script starts, and prints its own if it fails."""
    os.environ[_WANTED] = "1"
    core.explain_all_programs()
    try:
        yield
    except BaseException:
        _print(f"replica {job.ordinal()}")  # With no wait, since its peers may never come.
        raise
    core.wait()


@contextlib.contextmanager
def of_spawned_replica() -> Iterator[None]:
    """Prints this replica's report, if the script that started it is under `--report`."""
    if _WANTED not in os.environ:
        yield
        return
    core.explain_all_programs()
    try:
        yield
        core.wait()
    finally:
        _print(f"spawned replica {job.ordinal()}")


def _titled(title: str, summary: Summary) -> str:
    is_idle = not summary.metrics["executions"] and not summary.fallbacks
    lines = ["this process ran nothing on the device"] if is_idle else summary.lines()
    return "\n  ".join([f"instep: report of {title}", *lines])


def _print(title: str) -> None:
    # One write, so that the replicas' reports do not mix.
    sys.stderr.write(_titled(title, Summary.take()) + "\n")

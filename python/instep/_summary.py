"""The summary with which `instep run --report` ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from instep._native import core

_MOST_CAUSES = 10


@dataclass(frozen=True)
class Summary:
    """What one replica's device did."""

    metrics: dict[str, Any]
    # How many programs each line is to blame for, and what was new about the last.
    causes: list[tuple[int, str, str]]

    @staticmethod
    def take() -> "Summary":
        core.wait()
        return Summary(core.metrics(), core.compilation_causes())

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
        causes = sorted(self.causes, key=lambda cause: -cause[0])
        lines = [
            f"executions: {counts['executions']}, with {counts['collectives']} collectives",
            f"compilations: {counts['compilations']}",
            *(f"  {count} for {line}: {what}" for count, line, what in causes[:_MOST_CAUSES]),
        ]
        if rest := causes[_MOST_CAUSES:]:
            lines.append(f"  {sum(cause[0] for cause in rest)} for {len(rest)} other lines")
        return [
            *lines,
            f"fallbacks: {sum(counts['fallbacks'].values())}",
            *(f"  {count} of {op}" for op, count in counts["fallbacks"].items()),
            "time: " + ", ".join(f"{name} {seconds:.2f} s" for name, seconds in times.items()),
            f"peak memory: {counts['peak_memory_bytes'] / 2**20:.1f} MiB",
        ]


def describe(summaries: Sequence[Summary]) -> str:
    return "\n".join(
        "\n  ".join([f"instep: report of replica {ordinal}", *summary.lines()])
        for ordinal, summary in enumerate(summaries)
    )

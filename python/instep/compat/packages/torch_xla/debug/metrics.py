"""`instep.metrics()` under torch_xla's names."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from instep._base.native import core
from instep._runtime import job

from .. import _steps

# Each metric's count and seconds, among Instep's.
_METRICS = {
    "CompileTime": ("compilations", "compile_seconds"),
    "ExecuteTime": ("executions", "execute_seconds"),
}

# What the totals were when they were last cleared.
_cleared_counters: Counter[str] = Counter()
_cleared_metrics: dict[str, Any] = {}


def _totals() -> dict[str, Any]:
    return job.metrics() if core.is_started() else {}


def _counters() -> Counter[str]:
    totals = _totals()
    counters = Counter(dict(totals.get("fallbacks", {}).items()))
    counters["MarkStep"] = _steps.own.steps
    counters["UncachedCompile"] = totals.get("compilations", 0)
    counters["CachedCompile"] = totals.get("executions", 0) - totals.get("compilations", 0)
    return counters - _cleared_counters


def counter_names() -> list[str]:
    return sorted(_counters())


def counter_value(name: str) -> int | None:
    return _counters().get(name)


def executed_fallback_ops() -> list[str]:
    return [name for name in counter_names() if "::" in name]


def metric_names() -> list[str]:
    return [name for name in _METRICS if metric_data(name)]


def metric_data(name: str) -> tuple[int, float, tuple[()]] | None:
    """The count, the total in nanoseconds, and the single samples, which Instep does not keep."""
    if name not in _METRICS:
        return None
    totals = _totals()
    count, seconds = (totals.get(key, 0) - _cleared_metrics.get(key, 0) for key in _METRICS[name])
    return (count, seconds * 1e9, ()) if count else None


def clear_counters() -> None:
    _cleared_counters.update(_counters())


def clear_metrics() -> None:
    _cleared_metrics.update(_totals())


def clear_all() -> None:
    clear_counters()
    clear_metrics()


def metrics_report() -> str:
    return short_metrics_report()


def short_metrics_report(
    counter_names: Sequence[str] | None = None, metric_names: Sequence[str] | None = None
) -> str:
    report = ""
    for name in metric_names or _METRICS:
        if data := metric_data(name):
            report += f"Metric: {name}\n  TotalSamples: {data[0]}\n"
            report += f"  Accumulator: {data[1] / 1e6:.3f}ms\n"
    for name, value in sorted(_counters().items()):
        if not counter_names or name in counter_names or "::" in name:
            report += f"Counter: {name}\n  Value: {value}\n"
    return report

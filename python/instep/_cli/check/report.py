"""A check's findings, as the data that `--json` prints, and as text made from that."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

from instep._cli.check.chips import Peaks
from instep._cli.check.compiler import Refusal
from instep._cli.check.cures import Cure
from instep._cli.check.findings import Findings, Program
from instep._cli.check.footprint import Footprint
from instep._cli.check.machines import MARGIN, Slice
from instep._launch import traffic
from instep._launch.traffic import size_of

Facts = dict[str, Any]

PLACEHOLDER = "1 or True; 0 or False after isnan, isinf, any and a gradient scaler's test"
_SLICE_KEYS = "name", "devices", "kind", "device_bytes", "usable_bytes"


def facts_of(findings: Findings, footprints: list[Footprint | Refusal], cure: Cure | None) -> Facts:
    programs = [
        _program(number, *each, findings.slice)
        for number, each in enumerate(zip(findings.programs, footprints, strict=True), 1)
    ]
    errors = [each["error"] for each in programs if each["error"]]
    if findings.failure:
        errors.append(findings.failure)
    elif not programs:
        errors.append(
            "The script ran no program on the xla device, so there is nothing to check. Move "
            "the model there, with instep.parallelize or .to(instep.device())."
        )
    return {
        "passed": not errors,
        "errors": errors,
        "would_fit": cure and dataclasses.asdict(cure),
        "slice": {key: getattr(findings.slice, key) for key in _SLICE_KEYS},
        "replicas": findings.replicas,
        "steps": findings.steps,
        "stopped_at": findings.stopped_at,
        "programs": programs,
        "recompilations": findings.recompilations,
        "fallbacks": [
            {"op": place.partition(" at ")[0], "line": place.partition(" at ")[2], "count": count}
            for place, count in findings.fallbacks.items()
        ],
        "differences": [{"what": what, "count": n} for what, n in findings.differences.items()],
        "placeholder": PLACEHOLDER,
        "reads": [{"line": line, "count": count} for line, count in findings.reads.items()],
        "withheld": findings.withheld,
        "notes": [*findings.notes, *_caveats(findings)],
    }


def _caveats(findings: Findings) -> Iterator[str]:
    """How the check itself may have ended the script."""
    if findings.failure:
        if findings.withheld:
            yield "The script may have failed for want of a save that the check skipped."
    elif findings.programs and not findings.steps:
        yield "The script ended before its first optimizer step, so no training was checked."
    elif findings.reads and not findings.stopped_at:
        yield (
            f"The script ended by itself after {_counted(findings.steps, 'step')}. If it branched "
            "on a placeholder, it may go further in a real run."
        )


def _largest_array(text: str) -> str:
    """Of a program's results, as a sentence. XLA may have fused it away."""
    arrays, line = [], "an unknown line"
    for row in text.splitlines():
        if row.startswith("  // "):
            line = row.removeprefix("  // ")
        elif " = func.call " in row:
            for sizes, bits in re.findall(r"<((?:\d+x)+)[a-z]+(\d+)>", row.rpartition("->")[2]):
                shape = [int(size) for size in sizes.split("x")[:-1]]
                arrays.append((math.prod(shape) * int(bits) // 8, shape, line))
    if not arrays:
        return ""
    size, shape, line = max(arrays, key=lambda array: array[0])
    return f" Its largest result has shape {shape} and takes {size_of(size)}, at or after {line}."


def _program(number: int, program: Program, found: Footprint | Refusal, target: Slice) -> Facts:
    title = f"Program {number}, which ends at {program.line},"
    memory, error = None, None
    if isinstance(found, Refusal):
        culprit = f" for {found.op} at {found.line or program.line}" if found.op else ""
        error = f"{title} does not compile{culprit}: {found.message}"
    else:
        program = dataclasses.replace(program, collectives=program.collectives + found.collectives)
        memory = found.parts | {"total": found.total}
        if not found.is_exact or found.total > target.usable_bytes:
            need = "at least " * (not found.is_exact) + size_of(found.total)
            largest = _largest_array("".join(piece.text for piece in program.pieces))
            error = (
                f"{title} does not fit: it needs {need} on each device, where a program may take "
                f"{size_of(target.usable_bytes)}.{largest}"
            )
    return {
        "number": number,
        "line": program.line,
        "replicas": program.replicas,
        "runs": program.runs,
        "memory_bytes": memory,
        "flops": sum(program.flops.values()),
        "traffic_bytes": int(program.traffic_bytes),
        "estimated_seconds": target.peaks and _estimate(program, target.peaks),
        "collectives": traffic.summed(program.collectives),
        "whole_arrays": traffic.whole_arrays(program.whole_arrays),
        "error": error,
    }


def _estimate(program: Program, peaks: Peaks) -> dict[str, float]:
    """As if each part ran at the chip's peak, and none overlapped another."""
    # In a ring, an all-reduce is a reduce-scatter and an all-gather. So is a broadcast here.
    sent = sum(
        size * (1 - 1 / group) * (2 if kind in ("all_reduce", "broadcast") else 1)
        for kind, group, size, _ in program.collectives
    )
    parts = {
        "products": sum(n / getattr(peaks, kind) for kind, n in program.flops.items()) / 1e12,
        "traffic": program.traffic_bytes / peaks.memory / 1e9,
        "collectives": sent / peaks.links / 1e9,
    }
    return parts | {"total": sum(parts.values())}


def describe(facts: Facts) -> str:
    target = facts["slice"]
    failures = [f"FAILED: {error}" for error in facts["errors"]]
    if not facts["programs"]:
        return "\n\n".join(failures)
    paragraphs = [
        f"{target['name']}: {_counted(target['devices'], 'device')} ({target['kind']}), with "
        f"{size_of(target['device_bytes'])} each, of which a program may take "
        f"{size_of(target['usable_bytes'])}. That leaves a margin of {MARGIN:.0%}.\n"
        f"Recorded {_counted(facts['steps'], 'step')} on "
        f"{_replicas(facts['replicas'])}, for which it compiles "
        f"{_counted(len(facts['programs']), 'program')}.",
        *("\n  ".join(_program_lines(program, facts)) for program in facts["programs"]),
        "\n".join(_remarks(facts)),
        *failures,
    ]
    if any(" does not fit: " in error for error in facts["errors"]):
        paragraphs.append(_describe_cure(facts["would_fit"]))
    if facts["passed"]:
        most = max(program["memory_bytes"]["total"] for program in facts["programs"])
        paragraphs.append(
            f"PASSED: every program compiles for {target['name']} and fits. The largest takes "
            f"{size_of(most)} of {size_of(target['usable_bytes'])}."
        )
        if facts["stopped_at"]:
            paragraphs[-1] += (
                f"\nThe script was stopped at {facts['stopped_at']}, in step {facts['steps']}. To "
                "check what comes later, raise --steps."
            )
    return "\n\n".join(paragraphs)


def _describe_cure(cure: Facts | None) -> str:
    if not cure:
        return (
            "No sharding was found to fit. Lower the batch size or the length, checkpoint "
            "activations, or spread the model with instep.parallelize and a tensor axis."
        )
    layout, need = f'shard="{cure["shard"]}"', size_of(cure["needed_bytes"])
    if cure["is_checked"]:
        return f"It would fit with {layout}: checked so, its largest program takes {need}."
    return (
        f"It should fit with {layout} on {cure['devices']} devices, at an estimated {need} each. "
        "Check that next."
    )


def _program_lines(program: Facts, facts: Facts) -> Iterator[str]:
    where = f" on {_replicas(program['replicas'])}" * (program["replicas"] != facts["replicas"])
    runs = _counted(program["runs"], "run")
    yield f"Program {program['number']}: {runs}{where}, ends at {program['line']}"
    if memory := program["memory_bytes"]:
        total, limit = memory["total"], facts["slice"]["usable_bytes"]
        parts = [f"{k.replace('_', ' ')} {size_of(n)}" for k, n in memory.items() if k != "total"]
        yield f"memory: {size_of(total)} of {size_of(limit)} ({total / limit:.0%})"
        yield f"  {', '.join(parts)}"
    else:
        yield "does not compile"
    yield f"FLOPs of products: {program['flops']:.3g}, traffic: {size_of(program['traffic_bytes'])}"
    if seconds := program["estimated_seconds"]:
        times = {name: f"{1e3 * each:,.1f} ms" for name, each in seconds.items()}
        total = times.pop("total")
        yield f"time, estimated from published peaks and not measured: {total}"
        yield f"  {', '.join(f'{name} {each}' for name, each in times.items())}"
    yield from traffic.lines_of(program)


def _remarks(facts: Facts) -> Iterator[str]:
    sections = {
        "Recompilations": facts["recompilations"],
        "Fallbacks to the CPU": [
            "{count} of {op} at {line}".format_map(each) for each in facts["fallbacks"]
        ],
        "Differences between replicas": [
            "{count} of: {what}".format_map(each) for each in facts["differences"]
        ],
        f"Reads that got a placeholder{f' ({PLACEHOLDER})' * bool(facts['reads'])}": [
            "{count} at {line}".format_map(each) for each in facts["reads"]
        ],
        "Saves and files that were not written": facts["withheld"],
    }
    for title, items in sections.items():
        yield "\n  ".join([f"{title}:", *items]) if items else f"{title}: none"
    yield from facts["notes"]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _replicas(ordinals: list[int]) -> str:
    return f"replica{'s' * (len(ordinals) != 1)} {', '.join(map(str, ordinals))}"

"""A check's findings, as the data that `--json` prints, and as text made from that."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

from instep._cli.check.compiler import Cost, Overflow, Refusal
from instep._cli.check.findings import Findings, Program

Facts = dict[str, Any]

PLACEHOLDER = "1 or True; 0 or False after isnan, isinf, any and a gradient scaler's test"
_CURE = (
    'Shard it (shard="parameters", or a tensor axis), lower the batch size, checkpoint '
    "activations, or take a larger slice."
)


def facts_of(findings: Findings) -> Facts:
    limit = findings.slice.device_bytes
    programs = [_program(number, each, limit) for number, each in enumerate(findings.programs, 1)]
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
        "slice": dataclasses.asdict(findings.slice),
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
            "on a placeholder, it may go further on a TPU."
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
    return f" Its largest result has shape {shape} and takes {_size(size)}, at or after {line}."


def _program(number: int, program: Program, limit: int) -> Facts:
    outcome, title = program.outcome, f"Program {number}, which ends at {program.line},"
    memory, flops, error = None, None, None
    if isinstance(outcome, Cost):
        flops = outcome.flops
        memory = {
            "arguments": outcome.arguments,
            "new_outputs": outcome.outputs - outcome.donated,
            "temporaries": outcome.temporaries,
            "code": outcome.code,
        }
    elif isinstance(outcome, Overflow):
        memory = {"program": outcome.needed}
    elif isinstance(outcome, Refusal):
        culprit = f" for {outcome.op} at {outcome.line or program.line}" if outcome.op else ""
        error = f"{title} does not compile{culprit}: {outcome.message}"
    if memory:
        memory["other_arrays"] = program.other_bytes
        memory["total"] = sum(memory.values())
        if isinstance(outcome, Overflow) or memory["total"] > limit:
            need = "at least " * isinstance(outcome, Overflow) + _size(memory["total"])
            error = (
                f"{title} does not fit: it needs {need} on each device, which has "
                f"{_size(limit)}.{_largest_array(program.text)} {_CURE}"
            )
    return {
        "number": number,
        "line": program.line,
        "replicas": program.replicas,
        "runs": program.runs,
        "memory_bytes": memory,
        "flops": flops,
        "collectives": _collectives(program),
        "error": error,
    }


def _collectives(program: Program) -> list[Facts]:
    sizes = collections.defaultdict(list)
    for kind, group, size, line in program.collectives:
        sizes[kind, group, line].append(size)
    return [
        {"kind": kind, "group_size": group, "line": line, "count": len(each), "bytes": sum(each)}
        for (kind, group, line), each in sizes.items()
    ]


def describe(facts: Facts) -> str:
    target = facts["slice"]
    failures = [f"FAILED: {error}" for error in facts["errors"]]
    if not facts["programs"]:
        return "\n\n".join(failures)
    paragraphs = [
        f"{target['name']}: {_counted(target['devices'], 'device')} ({target['kind']}), with "
        f"{_size(target['device_bytes'])} each. Recorded {_counted(facts['steps'], 'step')} on "
        f"{_replicas(facts['replicas'])}, for which it compiles "
        f"{_counted(len(facts['programs']), 'program')}.",
        *("\n  ".join(_program_lines(program, facts)) for program in facts["programs"]),
        "\n".join(_remarks(facts)),
        *failures,
    ]
    if facts["passed"]:
        most = max(program["memory_bytes"]["total"] for program in facts["programs"])
        paragraphs.append(
            f"PASSED: every program compiles for {target['name']} and fits. The largest takes "
            f"{_size(most)} of {_size(target['device_bytes'])}."
        )
        if facts["stopped_at"]:
            paragraphs[-1] += (
                f"\nThe script was stopped at {facts['stopped_at']}, in step {facts['steps']}. To "
                "check what comes later, raise --steps."
            )
    return "\n\n".join(paragraphs)


def _program_lines(program: Facts, facts: Facts) -> Iterator[str]:
    where = f" on {_replicas(program['replicas'])}" * (program["replicas"] != facts["replicas"])
    runs = _counted(program["runs"], "run")
    yield f"Program {program['number']}: {runs}{where}, ends at {program['line']}"
    if memory := program["memory_bytes"]:
        total, limit = memory["total"], facts["slice"]["device_bytes"]
        parts = [f"{k.replace('_', ' ')} {_size(n)}" for k, n in memory.items() if k != "total"]
        yield f"memory: {_size(total)} of {_size(limit)} ({total / limit:.0%})"
        yield f"  {', '.join(parts)}"
    else:
        yield "does not compile"
    if program["flops"] is not None:
        yield f"FLOPs: {program['flops']:.3g}"
    for each in program["collectives"]:
        yield (
            f"{each['count']} {each['kind']} among {each['group_size']}, {_size(each['bytes'])}, "
            f"at {each['line']}"
        )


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


def _size(count: int) -> str:
    for power, unit in (40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB"):
        if count >= 1 << power:
            return f"{count / (1 << power):.2f} {unit}"
    return f"{count} B"

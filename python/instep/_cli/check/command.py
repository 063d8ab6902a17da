"""The command's options, and its three stages: rehearse, compile and report."""

import argparse
import json
import os
import signal
import sys

from instep._cli.check import report
from instep._cli.check.casting import rehearse
from instep._cli.check.compiler import Compiler, Refusal
from instep._cli.check.cures import find_cure
from instep._cli.check.findings import Findings
from instep._cli.check.footprint import Footprint, footprint_of
from instep._cli.check.machines import Gpus, Tpus


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpu", metavar="MODEL:N", help="such as h100:8, a100:4 or l4:1")
    add("--tpu", metavar="SLICE", help="such as v5e:2x4, v6e:8x8 or v5p:2x2x4")
    add("--steps", type=int, default=3, metavar="N", help="optimizer steps to record (default: 3)")
    add("--all-replicas", action="store_true", help="run each one, not the first two and the last")
    add("--json", action="store_true", help="print JSON, and send the script's output to stderr")


def check(options: argparse.Namespace) -> int:
    """Returns the exit status. Raises ValueError if the check cannot begin."""
    if bool(options.gpu) == bool(options.tpu):
        raise ValueError(
            "Name either GPUs or a TPU slice, before the script: instep check --gpu h100:8 train.py"
        )
    if options.steps < 1:
        raise ValueError(f"--steps must be at least 1, not {options.steps}.")
    if not os.path.isfile(options.script):
        raise ValueError(f"There is no file {options.script}.")
    for ending in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))  # To clean up.
    with Compiler(Gpus(options.gpu) if options.gpu else Tpus(options.tpu)) as compiler:

        def attempt(shard: str) -> Footprint | None:
            again, found = _examine(options, compiler, shard)
            has_failed = again.failure or any(isinstance(each, Refusal) for each in found)
            return None if has_failed else _largest(found)

        findings, footprints = _examine(options, compiler)
        largest, cure = _largest(footprints), None
        if largest and largest.total > compiler.slice.usable_bytes:
            cure = find_cure(findings, largest, attempt)
    facts = report.facts_of(findings, footprints, cure)
    print(json.dumps(facts, indent=2) if options.json else report.describe(facts))
    return 0 if facts["passed"] else 1


def _examine(
    options: argparse.Namespace, compiler: Compiler, shard: str | None = None
) -> tuple[Findings, list[Footprint | Refusal]]:
    findings = Findings.merge(compiler.slice, *rehearse(options, compiler.slice, shard))
    footprints = []
    for number, program in enumerate(findings.programs, 1):
        print(f"instep: compiling {number} of {len(findings.programs)}", file=sys.stderr)
        footprints.append(footprint_of(program, compiler))
        if shard and (most := _largest(footprints)) and most.total > compiler.slice.usable_bytes:
            break  # That layout is no cure.
    return findings, footprints


def _largest(found: list[Footprint | Refusal]) -> Footprint | None:
    compiled = (each for each in found if isinstance(each, Footprint))
    return max(compiled, key=lambda each: each.total, default=None)

"""The command's options, and its three stages: rehearse, compile and report."""

import argparse
import json
import os
import signal
import sys

from instep._cli.check import report
from instep._cli.check.casting import rehearse
from instep._cli.check.compiler import Compiler, Overflow
from instep._cli.check.findings import Findings


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tpu", metavar="SLICE", help="required: such as v5e:2x4, v6e:8x8 or v5p:2x2x4")
    add("--steps", type=int, default=3, metavar="N", help="optimizer steps to record (default: 3)")
    add("--all-replicas", action="store_true", help="run each one, not the first two and the last")
    add("--json", action="store_true", help="print JSON, and send the script's output to stderr")


def check(options: argparse.Namespace) -> int:
    """Returns the exit status. Raises ValueError if the check cannot begin."""
    if not options.tpu:
        raise ValueError("Name a slice before the script: instep check --tpu v5e:2x4 train.py")
    if options.steps < 1:
        raise ValueError(f"--steps must be at least 1, not {options.steps}.")
    if not os.path.isfile(options.script):
        raise ValueError(f"There is no file {options.script}.")
    for ending in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))  # To clean up.
    with Compiler(options.tpu) as compiler:
        records, failure = rehearse(options, compiler.slice)
        findings = Findings.merge(compiler.slice, records, failure)
        for number, program in enumerate(findings.programs, 1):
            if program.least_bytes > compiler.slice.device_bytes:
                program.outcome = Overflow(program.least_bytes)  # The compiler would try for long.
                continue
            print(f"instep: compiling {number} of {len(findings.programs)}", file=sys.stderr)
            program.outcome = compiler.compile(program.text, program.is_joint)
    facts = report.facts_of(findings)
    print(json.dumps(facts, indent=2) if options.json else report.describe(facts))
    return 0 if facts["passed"] else 1

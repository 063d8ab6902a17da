"""Runs PyTorch's operator database on the device, against the CPU, and prints the coverage.

python tests/opinfo.py                    # Every entry and sample, which takes hours.
python tests/opinfo.py --samples 4 topk   # Entries whose names match, with a few samples each.
"""

import argparse
import collections
import multiprocessing
import os
import random
import re
import sys
import warnings

from instep._base.native import core
from opinfo_checks import CHECKS, ENTRIES, KNOWN_FAILURES, Verdict, check_entry, prepare

KINDS = ("on the device", "falls back", "raises", "wrong", "crashes")
# For one entry. One that hangs counts as a crash.
DEADLINE_SECONDS = 900


def work(names, checks, options, pipe):
    prepare()
    core.set_cpu_kernels(not options.plain)
    warnings.simplefilter("ignore")
    for name in names:
        pipe.send({check: check_entry(name, check, options.samples) for check in checks})
    os._exit(0)


def verdicts(names, checks, options):
    """Yields each entry's. They come from a child process, so that a crash is one more verdict."""
    fork = multiprocessing.get_context("fork")
    waiting = collections.deque(names)
    while waiting:
        ours, theirs = fork.Pipe(duplex=False)
        child = fork.Process(target=work, args=(list(waiting), checks, options, theirs))
        child.start()
        theirs.close()
        try:
            while waiting:
                if not ours.poll(DEADLINE_SECONDS):
                    child.kill()
                found = ours.recv()
                yield waiting.popleft(), found
        except EOFError:
            yield waiting.popleft(), dict.fromkeys(checks, Verdict("crashes"))
        child.join()


def print_table(results, checks):
    heads = ["Check", "Entries", *map(str.capitalize, KINDS), "Types only", "Pass", "No fallback"]
    print(f"\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for check in checks:
        column = [found[check] for found in results if found[check]]
        counts = collections.Counter(verdict.kind for verdict in column)
        if total := len(column):
            passed = counts["on the device"] + counts["falls back"]
            cells = [check, total, *(counts[kind] for kind in KINDS)]
            cells.append(sum(not verdict.has_values for verdict in column))
            cells += [f"{passed / total:.1%}", f"{counts['on the device'] / total:.1%}"]
            print(f"| {' | '.join(map(str, cells))} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", help="regular expressions for whole names")
    parser.add_argument("--checks", default=",".join(CHECKS), help="default: %(default)s")
    parser.add_argument("--samples", type=int, help="at most so many for each entry and check")
    parser.add_argument("--share", type=float, default=1, help="a seeded share of the entries")
    parser.add_argument("--plain", action="store_true", help="StableHLO alone, as off the CPU")
    options = parser.parse_args()
    checks = options.checks.split(",")
    names = [n for n in ENTRIES if any(re.fullmatch(p, n) for p in options.patterns or [".*"])]
    names = [name for name in names if random.Random(name).random() < options.share]

    results, surprises = {}, 0
    for name, found in verdicts(names, checks, options):
        results[name] = found
        for check, verdict in found.items():
            if verdict and verdict.kind != "on the device":
                is_known = verdict.kind == "raises" and name in KNOWN_FAILURES
                surprises += verdict.kind != "falls back" and not is_known
                detail = KNOWN_FAILURES[name] if is_known else verdict.detail
                print(f"{name} [{check}] {verdict.kind}: {detail}", flush=True)
    print_table(results.values(), checks)
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())

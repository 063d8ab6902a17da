"""Runs PyTorch's operator database on the device, against the CPU, and prints the coverage.

python tests/opinfo.py                    # Every entry and sample, which takes hours.
python tests/opinfo.py --samples 4 topk   # Entries whose names match, with a few samples each.
"""

import argparse
import collections
import random
import re
import sys
import warnings

from instep._base.native import core
from isolation import results_of
from opinfo_checks import CHECKS, ENTRIES, KNOWN_FAILURES, Verdict, check_entry, prepare

KINDS = ("on the device", "falls back", "raises", "wrong", "crashes")


def verdicts(names, checks, options):
    def set_up():
        prepare()
        core.set_cpu_kernels(not options.plain)
        warnings.simplefilter("ignore")

    def check_all(name):
        return {check: check_entry(name, check, options.samples) for check in checks}

    for name, found in results_of(check_all, names, set_up):
        yield name, found or dict.fromkeys(checks, Verdict("crashes"))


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

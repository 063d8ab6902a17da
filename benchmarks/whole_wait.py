"""Whole jobs beside eager PyTorch, in new processes with an empty compile cache."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from jobs import JOBS
from timing import favour_peers, print_table, speedup

SCRIPT = str(Path(__file__).with_name("jobs.py"))
REPLICAS = {"SFTTrainer": 2}
# These are also run as an accelerator runs them, with every program compiled.
COMPILED = ("6 blocks", "48 blocks", "500 tensors", "LSTM")

Figures = dict[str, Any]


def run(job: str, device: str, **variables: str) -> Figures:
    replicas = REPLICAS.get(job, 1)
    if device == "xla":
        launcher = ["-m", "instep", "run", f"--replicas={replicas}"]
    elif replicas > 1:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={replicas}"]
        launcher += ["--master-addr=127.0.0.1"]
    else:
        launcher = []
    done = subprocess.run(
        [sys.executable, *launcher, SCRIPT, job, device],
        env=os.environ | {"INSTEP_CACHE": "", **variables},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{job} failed on {device}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def median(runs: list[Figures], key: str) -> float:
    return statistics.median(each[key] for each in runs)


def race(job: str, rounds: int) -> dict[str, str]:
    turns = [(run(job, "xla"), run(job, "cpu")) for _ in range(rounds)]
    ours, eager = map(list, zip(*turns, strict=True))
    for actual, expected in zip(ours[0]["results"], eager[0]["results"], strict=True):
        if not math.isclose(actual, expected, rel_tol=1e-3):
            sys.exit(f"{job}: Instep gives {actual}, and eager {expected}.")
    row = {
        "job": job,
        "eager, s": f"{median(eager, 'seconds'):.2f}",
        "Instep, s": f"{median(ours, 'seconds'):.2f}",
        "Instep's speed": speedup(*([each["seconds"] for each in runs] for runs in (ours, eager))),
        "memory to eager": f"{median(ours, 'peak_bytes') / median(eager, 'peak_bytes'):.2f}x",
        "programs": str(ours[0]["compilations"]),
        "executables": str(ours[0]["executables"]),
    }
    print(*row.values(), sep="; ", file=sys.stderr)
    return row


def compile_times(jobs: list[str], rounds: int) -> list[dict[str, str]]:
    ways = {"with the CPU's kernels": {}, "without": {"WITHOUT_KERNELS": "1"}}
    runs: dict[tuple[str, str], list[Figures]] = {(job, way): [] for job in jobs for way in ways}
    for _ in range(rounds):
        for job, way in runs:
            runs[job, way].append(run(job, "xla", INSTEP_COMPILE="always", **ways[way]))
    return [
        {"job": job} | {way: f"{median(runs[job, way], 'compile_seconds'):.2f}" for way in ways}
        for job in jobs
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="which to run")
    parser.add_argument("--rounds", type=int, default=3, help="how often each is timed, 2 or more")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be 2 or more")
    favour_peers()
    print_table("Whole jobs", [race(job, options.rounds) for job in options.jobs])
    compiled = [job for job in options.jobs if job in COMPILED]
    print_table(
        "Seconds of compiling, under INSTEP_COMPILE=always", compile_times(compiled, options.rounds)
    )


if __name__ == "__main__":
    main()

"""FSDPv2 on two devices, beside sharded replicas and beside torch_xla's own SPMD."""

import argparse
import contextlib
import math
import os
import socket
import statistics
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from contenders import HERE, INSTALLATION, Contender, Setup
from settings import GPTS, STEPS_IN_A_ROUND
from timing import favour_peers, interleave, print_table, processor, speedup

DEVICES = 2
OURS, REPLICAS, PEER = "FSDPv2", "replicas", "torch_xla"


def setups_of(name: str, setup: Setup) -> list[Setup]:
    """One for each of a contender's processes."""
    if name != REPLICAS:
        return [setup]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
    job |= setup.variables | {"WORLD_SIZE": DEVICES}
    return [
        replace(setup, cores=[core], variables=job | {"RANK": rank})
        for rank, core in enumerate(setup.cores)
    ]


def train(team: list[Contender], steps: int) -> float:
    for process in team:
        process.ask(steps)
    return statistics.mean(process.reply()["loss"] for process in team)


def race(model: str, names: list[str], setup: Setup, rounds: int) -> dict[str, str]:
    with contextlib.ExitStack() as stack:
        teams = {
            name: [
                stack.enter_context(contextlib.closing(Contender(name, model, each)))
                for each in setups_of(name, setup)
            ]
            for name in names
        }
        for team in teams.values():
            for process in team:
                process.reply()
        losses = {name: train(team, 8) for name, team in teams.items()}
        if not all(math.isclose(loss, losses[REPLICAS], rel_tol=1e-4) for loss in losses.values()):
            sys.exit(f"{model}: the eighth losses differ: {losses}.")
        steps = 2 * STEPS_IN_A_ROUND[model]
        times = interleave({name: partial(train, x, steps) for name, x in teams.items()}, rounds)
    row = {"model": model, "a step, ms": f"{1e3 * statistics.median(times[OURS]) / steps:.1f}"}
    return row | {name: speedup(times[OURS], times[name]) for name in names if name != OURS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=GPTS, default=GPTS, help="which to train")
    parser.add_argument("--rounds", type=int, default=15, help="how often each is timed")
    parser.add_argument("--peers", type=Path, default=HERE.parent / "build/peers")
    options = parser.parse_args()
    favour_peers()
    cores = sorted(os.sched_getaffinity(0))[:DEVICES]
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(cores, Path(folder), options.peers, worker="spmd_worker.py")
        setup.variables["CPU_NUM_DEVICES"] = DEVICES
        names = [name for name in (OURS, REPLICAS, PEER) if setup.is_installed(name)]
        if PEER not in names:
            print(f"For {PEER}: {INSTALLATION[PEER].format(setup.environment_of(PEER))}")
        rows = [race(model, names, setup, options.rounds) for model in options.models]
    print_table(f"FSDPv2's speed on {DEVICES} devices of {processor()}", rows)


if __name__ == "__main__":
    main()

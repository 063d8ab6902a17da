"""A training step with AdamW on one replica, beside each peer that is installed."""

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path

from contenders import HERE, INSTALLATION, PEAK, Setup
from operations import operations_in_a_step
from race import OURS, PLAIN, Race, first_steps, start
from settings import FOR_A_GPU, GPTS, MODELS, STEPS_IN_A_ROUND, STEPS_IN_A_ROUND_ON_A_GPU
from timing import favour_peers, print_table

BLOCKS = "Instep, torch.compile"
PEERS = ("eager", "torch.compile", "JAX", "torch_xla")
ONLY_FOR = {PLAIN: GPTS, BLOCKS: ("tiny",), "torch_xla": GPTS}
CACHING = (OURS, "torch.compile")


def run(model: str, names: list[str], setup: Setup, rounds: int, is_thorough: bool) -> Race:
    """A thorough race also times the start, and includes torch_xla and its script."""
    steps = STEPS_IN_A_ROUND.get(model, 1) if setup.platform == "cpu" else STEPS_IN_A_ROUND_ON_A_GPU
    race = Race(model, len(setup.cores), steps)
    names = [name for name in names if model in ONLY_FOR.get(name, [model])]
    if not is_thorough:
        names = [name for name in names if name not in (PLAIN, "torch_xla")]
    else:
        with contextlib.ExitStack() as stack:
            contenders = start(stack, [name for name in names if name in CACHING], model, setup)
            race.cold = first_steps(contenders, CACHING, setup)
    race.run(names, setup, rounds, tolerance=1e-3 if setup.precision == "float32" else 1e-2)
    return race


def print_speeds(races: list[Race]) -> None:
    def times(race: Race) -> dict[str, str]:
        return {name: f"{race.milliseconds(name):.1f}" for name in race.times}

    def speeds(race: Race) -> dict[str, str]:
        best = race.best_of(PEERS[:3])
        cells = {name: race.speed(name) for name in PEERS if name in race.times}
        if PEAK in race.times:
            cells["share of the peak"] = (
                f"{race.share_of_peak(operations_in_a_step(race.model)):.0%}"
            )
        return cells | {"best peer": f"{race.ratio(OURS, best):.2f}x, {best}"}

    def variants(race: Race) -> dict[str, str]:
        return {
            "plain AdamW, against eager": race.speed("eager", PLAIN),
            "plain AdamW, against torch_xla": race.speed("torch_xla", PLAIN),
            "`torch.compile`, against eager": race.speed("eager", BLOCKS),
        }

    for title, cells, shown in (
        ("Milliseconds for a step", times, races),
        ("Instep's speed", speeds, races),
        (
            "Instep's speed with other scripts",
            variants,
            [r for r in races if any(variants(r).values())],
        ),
    ):
        rows = [{"model": race.model, "cores": str(race.cores)} | cells(race) for race in shown]
        print_table(title, rows)


def print_starts(races: list[Race]) -> None:
    def seconds(race: Race) -> dict[str, str]:
        cells = {}
        for name, cold in race.cold.items():
            cells[f"{name}, cold"] = f"{cold['seconds']:.1f}"
            cells[f"{name}, warm"] = f"{race.started[name]['seconds']:.1f}"
        if "torch.compile" in race.cold:
            ratio = race.cold["torch.compile"]["seconds"] / race.cold[OURS]["seconds"]
            cells["Instep's speed, cold"] = f"{ratio:.1f}x"
        return cells | {"Instep's compiling, warm": f"{race.started[OURS]['compile_seconds']:.2f}"}

    def memory(race: Race) -> dict[str, str]:
        peaks = {n: race.finished[n]["peak_bytes"] for n in (OURS, *PEERS) if n in race.finished}
        peaks["Instep, cold"] = race.cold[OURS]["peak_bytes"]
        cells = {name: f"{peak / 2**20:.0f}" for name, peak in peaks.items()}
        ours, eager = (peaks[n] - race.finished[n]["file_bytes"] for n in (OURS, "eager"))
        return cells | {
            "Instep to eager": f"{peaks[OURS] / peaks['eager']:.2f}x",
            "without mapped files": f"{ours / eager:.2f}x",
        }

    for title, cells in (
        ("Seconds to the third step", seconds),
        ("Peak memory of the host, MiB", memory),
    ):
        print_table(title, [{"model": race.model} | cells(race) for race in races])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS + FOR_A_GPU, default=MODELS, help="which to train")
    add("--platform", choices=("cpu", "cuda"), default="cpu", help="where Instep runs")
    add("--beside", choices=("cpu", "cuda"), help="where its peers run (default: the same)")
    add("--precision", choices=("float32", "bf16"), default="float32", help="bf16 is by autocast")
    add("--no-starts", action="store_true", help="leaves out the time and memory of the start")
    add("--peers", nargs="*", choices=PEERS[1:], default=PEERS[1:], help="besides eager")
    add("--cores", nargs="+", type=int, help="how many (default: 1 and 2, or all for a GPU)")
    add("--rounds", type=int, default=15, help="how often each contender is timed")
    add("--environments", type=Path, default=HERE.parent / "build/peers", help="of other peers")
    options = parser.parse_args()
    options.beside = options.beside or options.platform
    if options.beside == "cuda":
        import torch

        if not torch.cuda.is_available():
            parser.error(f"PyTorch {torch.__version__} finds no GPU, which eager CUDA needs")
    if (options.platform, options.precision) != ("cpu", "float32"):
        options.peers = [name for name in options.peers if name not in INSTALLATION]
    options.cores = options.cores or ([1, 2] if options.platform == "cpu" else [os.cpu_count()])
    if options.rounds < 2 or min(options.cores) < 1:
        parser.error("a race needs at least 2 rounds and 1 core")
    return options


def main() -> None:
    options = parse_options()
    favour_peers()
    cores = sorted(os.sched_getaffinity(0))
    counts = sorted({min(count, len(cores)) for count in options.cores}, reverse=True)
    peers = Setup(cores, Path(), options.environments.absolute())
    for name in options.peers:
        if not peers.is_installed(name):
            command = INSTALLATION[name].format(peers.environment_of(name))
            print(f"{name} is left out. To install it: {command}", file=sys.stderr)
    names = [OURS, PLAIN, "eager", *filter(peers.is_installed, options.peers)]
    names += [BLOCKS, PEAK] * (options.platform == "cpu")

    races = []
    for model in options.models:
        with tempfile.TemporaryDirectory() as folder:
            for count in counts:
                setup = Setup(
                    cores[:count],
                    Path(folder),
                    peers.peers,
                    options.platform,
                    options.beside,
                    options.precision,
                )
                races.append(
                    run(
                        model,
                        names,
                        setup,
                        options.rounds,
                        count == counts[0] and not options.no_starts,
                    )
                )
    print_speeds(sorted(races, key=lambda race: -race.cores))
    print_starts([race for race in races if race.cold])


if __name__ == "__main__":
    main()

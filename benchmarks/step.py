"""A float32 training step with AdamW on one replica, beside each peer that is installed."""

import argparse
import contextlib
import itertools
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import chart
from contenders import HERE, INSTALLATION, Contender, Setup
from settings import GPTS, MODELS, STEPS_IN_A_ROUND, STEPS_IN_A_ROUND_ON_A_GPU
from timing import Times, favour_peers, interleave, print_table, ratios, speedup

OURS, PLAIN, BLOCKS = "Instep", "Instep, plain AdamW", "Instep, torch.compile"
PEERS = ("eager", "torch.compile", "JAX", "torch_xla")
LIMIT = "products alone"
ONLY_FOR = {PLAIN: GPTS, BLOCKS: ("tiny",), "torch_xla": GPTS}
CACHING = (OURS, "torch.compile")

Reply = dict[str, float]


@dataclass
class Race:
    model: str
    cores: int
    steps_in_a_round: int
    # After three steps, with an empty compile cache.
    cold: dict[str, Reply] = field(default_factory=dict)
    # Likewise, in the processes that race. Their cache is full if `cold` is not empty.
    started: dict[str, Reply] = field(default_factory=dict)
    finished: dict[str, Reply] = field(default_factory=dict)
    times: Times = field(default_factory=dict)

    def __str__(self) -> str:
        times = "; ".join(f"{name} {self.milliseconds(name):.1f}" for name in self.times)
        return f"{self.model}, cores: {self.cores}, ms: {times}"

    def milliseconds(self, name: str) -> float:
        return 1e3 * statistics.median(self.times[name]) / self.steps_in_a_round

    def speed(self, peer: str | None, ours: str = OURS) -> str:
        if peer not in self.times or ours not in self.times:
            return ""
        return speedup(self.times[ours], self.times[peer])

    def ratio(self, name: str, peer: str) -> float:
        return statistics.median(ratios(self.times[name], self.times[peer]))


def start(
    stack: contextlib.ExitStack, names: list[str], model: str, setup: Setup
) -> list[Contender]:
    """Builds the models at the same time, each on as many cores as it will race on."""
    cores = itertools.cycle(sorted(os.sched_getaffinity(0)))
    contenders = []
    for name in names:
        elsewhere = replace(setup, cores=[next(cores) for _ in setup.cores])
        contenders.append(Contender(name, model, elsewhere))
        stack.callback(contenders[-1].close)
    for contender in contenders:
        contender.reply()
    return contenders


def first_steps(
    contenders: list[Contender], timed: Container[str], setup: Setup
) -> dict[str, Reply]:
    """The contenders whose start is not timed compile at the same time."""
    untimed = [each for each in contenders if each.name not in timed]
    with ThreadPoolExecutor(len(contenders)) as pool:
        replies = dict(pool.map(lambda each: (each.name, each.train(3)), untimed))
    for each in contenders:
        each.move_to(setup.cores)
    return replies | {each.name: each.train(3) for each in contenders if each.name in timed}


def check_losses(race: Race) -> None:
    expected = race.started["eager"]["loss"]
    for name, reply in race.started.items():
        if name != LIMIT and not math.isclose(reply["loss"], expected, rel_tol=1e-3):
            sys.exit(f"{race.model}: {name}'s third loss is {reply['loss']}, eager's {expected}.")


def run(model: str, names: list[str], setup: Setup, rounds: int, is_thorough: bool) -> Race:
    """A thorough race also times the start, and includes torch_xla and its script."""
    steps = STEPS_IN_A_ROUND[model] if setup.platform == "cpu" else STEPS_IN_A_ROUND_ON_A_GPU
    race = Race(model, len(setup.cores), steps)
    names = [name for name in names if model in ONLY_FOR.get(name, MODELS)]
    if not is_thorough:
        names = [name for name in names if name not in (PLAIN, "torch_xla")]
    else:
        with contextlib.ExitStack() as stack:
            contenders = start(stack, [name for name in names if name in CACHING], model, setup)
            race.cold = first_steps(contenders, CACHING, setup)
    with contextlib.ExitStack() as stack:
        contenders = start(stack, names, model, setup)
        race.started = first_steps(contenders, race.cold, setup)
        check_losses(race)

        def one_round(contender: Contender) -> None:
            race.finished[contender.name] = contender.train(steps)

        race.times = interleave(
            {each.name: partial(one_round, each) for each in contenders}, rounds
        )
    return race


def print_speeds(races: list[Race]) -> None:
    def times(race: Race) -> dict[str, str]:
        return {name: f"{race.milliseconds(name):.1f}" for name in race.times}

    def speeds(race: Race) -> dict[str, str]:
        rivals = [name for name in PEERS[:3] if name in race.times]
        best = min(rivals, key=lambda name: race.ratio(OURS, name))
        cells = {name: race.speed(name) for name in PEERS if name in race.times}
        share = f"{race.ratio(OURS, LIMIT):.0%}" if LIMIT in race.times else ""
        return cells | {
            "best peer": f"{race.ratio(OURS, best):.2f}x, {best}",
            "share of the limit": share,
        }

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


def draw(races: list[Race], path: Path) -> None:
    speeds = {
        race.model: {n: race.ratio(n, "eager") for n in (OURS, BLOCKS, *PEERS) if n in race.times}
        for race in races
    }
    cores = "1 core" if races[0].cores == 1 else f"{races[0].cores} cores"
    path.write_text(chart.bars(f"Training speed on {cores}, as a multiple of eager's", speeds))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=MODELS, help="which to train")
    add("--platform", choices=("cpu", "cuda"), default="cpu", help="where every contender runs")
    add("--peers", nargs="*", choices=PEERS[1:], default=PEERS[1:], help="besides eager")
    add("--cores", nargs="+", type=int, help="how many (default: 1 and 2, or all for a GPU)")
    add("--rounds", type=int, default=15, help="how often each contender is timed")
    add("--environments", type=Path, default=HERE.parent / "build/peers", help="of other peers")
    add("--chart", type=Path, help="draws the speeds on the most cores in this SVG file")
    options = parser.parse_args()
    if options.platform == "cuda":
        import torch

        if not torch.cuda.is_available():
            parser.error(f"PyTorch {torch.__version__} finds no GPU, which eager CUDA needs")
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
    names = [OURS, PLAIN, BLOCKS, "eager", *filter(peers.is_installed, options.peers)]
    names += [LIMIT] * (options.platform == "cpu")

    races = []
    for model in options.models:
        with tempfile.TemporaryDirectory() as folder:
            for count in counts:
                setup = Setup(cores[:count], Path(folder), peers.peers, options.platform)
                races.append(run(model, names, setup, options.rounds, count == counts[0]))
                print(races[-1], file=sys.stderr)
    print_speeds(sorted(races, key=lambda race: -race.cores))
    on_most_cores = [race for race in races if race.cold]
    print_starts(on_most_cores)
    if options.chart:
        draw(on_most_cores, options.chart)


if __name__ == "__main__":
    main()

"""The steady step of stock models, in float32 and bf16, beside eager and torch.compile."""

import argparse
import os
import statistics
from pathlib import Path

import torch

import chart
from contenders import HERE, PEAK, Setup
from operations import operations_in_a_step
from race import OURS, PLAIN, Race
from stock_models import BUILDERS
from timing import favour_peers, print_table, processor

PEERS = ("eager", "torch.compile")
NARROW, EAGER_NARROW = "Instep, bf16", "eager, bf16"
FOR_MEMORY = "150k-words"
# Dropout draws other units in each contender. tests/architectures.py compares exactly.
TOLERANCE = 0.1


def speeds(race: Race) -> dict[str, str]:
    ours, eagers = (race.finished[name]["peak_bytes"] for name in (OURS, "eager"))
    return {"a step, ms": f"{race.milliseconds(OURS):.0f}"} | {
        **{peer: race.speed(peer) for peer in PEERS},
        "share of the peak": f"{race.share_of_peak(operations_in_a_step(race.model)):.0%}",
        "memory to eager's": f"{ours / eagers:.2f}x",
    }


def variants(race: Race) -> dict[str, str]:
    return {
        "bf16, against float32": race.speed(OURS, NARROW),
        "bf16, against eager's bf16": race.speed(EAGER_NARROW, NARROW),
        "plain AdamW, against fused": race.speed(OURS, PLAIN),
    }


def draw(races: list[Race], path: Path) -> None:
    shown = {
        race.model: {
            name: race.ratio(name, "eager") for name in (OURS, *PEERS) if name in race.times
        }
        for race in sorted(races, key=lambda race: -race.ratio(OURS, "eager"))
    }
    title = f"Training speed as a multiple of eager's, on {races[0].cores} cores of {processor()}"
    path.write_text(chart.bars(title, shown))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=BUILDERS, default=list(BUILDERS), help="which to train")
    add("--rounds", type=int, default=15, help="how often each contender is timed")
    add("--no-compile", action="store_true", help="leaves out torch.compile, which takes minutes")
    add("--chart", type=Path, help="draws the speeds in this SVG file")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("a race needs at least 2 rounds")
    favour_peers()
    # No start is timed, so the compile caches may stay.
    setup = Setup(sorted(os.sched_getaffinity(0))[:2], HERE.parent / "build/bench", Path())
    setup.folder.mkdir(parents=True, exist_ok=True)
    names = [OURS, *PEERS[: 1 if options.no_compile else 2], PEAK]
    races = [Race(model, len(setup.cores), 1) for model in options.models]
    # Without these instructions, eager takes minutes for some steps in bf16.
    has_bf16 = torch.cpu._is_avx512_bf16_supported()
    for race in races:
        others = [] if race.model == FOR_MEMORY else [NARROW, PLAIN, *[EAGER_NARROW] * has_bf16]
        race.run(names + others, setup, options.rounds, TOLERANCE)
    for title, cells in ("Instep's speed in float32", speeds), ("Other scripts", variants):
        print_table(title, [{"model": race.model} | cells(race) for race in races])
    peak = statistics.median(race.peak() for race in races)
    if leads := [r.ratio(OURS, r.best_of(PEERS)) for r in races if r.model != FOR_MEMORY]:
        print(
            f"The geometric mean against the better peer: {statistics.geometric_mean(leads):.2f}x"
        )
    print(f"The peak: {peak / 1e9:.0f} GFLOP/s on {processor()}")
    if options.chart:
        draw(races, options.chart)


if __name__ == "__main__":
    main()

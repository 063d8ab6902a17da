"""What comparing two replicas' weights by checksum costs, as a share of a run's time."""

import argparse
import statistics
from functools import partial

import instep
from instep._parallel import drift, models
from instep._sharding.checksums import check, is_due
from racing import REPLICAS, train
from settings import GPTS, STEPS_IN_A_ROUND
from timing import Times, interleave, print_table, ratios
from training import training_step
from workloads import build

RUNS = 100, 1_000, 10_000


def race(name: str, rounds: int) -> Times:
    model, batch = build(name, instep.ordinal())
    instep.parallelize(model, instep.Mesh(data=REPLICAS))
    [spread] = models.spreads_of(model.parameters())
    step = partial(training_step(model), *batch)
    train(step, 3)

    def compare() -> None:
        check(drift.weights_of(spread, 0), "in the benchmark")

    steps = partial(train, step, STEPS_IN_A_ROUND[name])
    return interleave({"steps": steps, "check": compare}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[*GPTS, "distilgpt2"], help="which to train")
    parser.add_argument("--rounds", type=int, default=15, help="how often each is timed")
    options = parser.parse_args()
    rows = []
    for name in options.models:
        times = instep.launch(race, (name, options.rounds), REPLICAS)[0]
        cost = statistics.median(ratios(times["steps"], times["check"])) * STEPS_IN_A_ROUND[name]
        row = {"model": name, "a check, in steps": f"{cost:.2f}"}
        for steps in RUNS:
            checks = sum(map(is_due, range(1, steps + 1)))
            row[f"of {steps:,} steps"] = f"{cost * checks / steps:.2%}"
        rows.append(row)
    print_table(f"Checksums on {REPLICAS} replicas", rows)


if __name__ == "__main__":
    main()

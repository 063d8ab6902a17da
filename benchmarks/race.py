"""Races contenders on one model, each in a process of its own."""

import contextlib
import itertools
import math
import os
import statistics
import sys
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

from contenders import PEAK, Contender, Setup
from timing import Times, interleave, ratios, speedup

OURS, PLAIN = "Instep", "Instep, plain AdamW"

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

    def best_of(self, peers: Container[str]) -> str:
        return min(filter(peers.__contains__, self.times), key=partial(self.ratio, OURS))

    def peak(self) -> float:
        """The cores' FLOP/s."""
        return 1e3 * self.finished[PEAK]["operations"] / self.milliseconds(PEAK)

    def share_of_peak(self, operations: int) -> float:
        return self.ratio(OURS, PEAK) * operations / self.finished[PEAK]["operations"]

    def run(self, names: list[str], setup: Setup, rounds: int, tolerance: float) -> None:
        """Stops unless the third losses agree within that share."""
        with contextlib.ExitStack() as stack:
            contenders = start(stack, names, self.model, setup)
            self.started = first_steps(contenders, self.cold, setup)
            expected = self.started["eager"]["loss"]
            for name, reply in self.started.items():
                if name != PEAK and not math.isclose(reply["loss"], expected, rel_tol=tolerance):
                    sys.exit(f"{self.model}: {name}'s loss is {reply['loss']}, eager's {expected}.")

            def one_round(contender: Contender) -> None:
                self.finished[contender.name] = contender.train(self.steps_in_a_round)

            self.times = interleave({c.name: partial(one_round, c) for c in contenders}, rounds)
        print(self, file=sys.stderr)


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

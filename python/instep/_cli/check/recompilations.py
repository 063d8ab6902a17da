"""Tells a script that keeps compiling from one that has several programs at one line."""

import re
from collections import Counter, defaultdict


class Recompilations:
    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()
        self._by_step: defaultdict[int, list[str]] = defaultdict(list)

    def note(self, step: int, so_far: list[str]) -> None:
        """Lays those that are new since the last call to that step."""
        now = Counter(so_far)
        self._by_step[step] += (now - self._seen).elements()
        self._seen = now

    def lasting(self, steps: int) -> list[str]:
        """Start-up, a first step and an evaluation each differ from the rest, but only once."""
        if steps:
            turns = [self._by_step[step] for step in range(2, steps + 2)]
        else:
            turns = [[message] for message in self._by_step[1]]
        causes = Counter(cause for turn in turns for cause in set(map(_cause, turn)))
        lasting = [message for turn in turns for message in turn if causes[_cause(message)] > 1]
        # Whatever sets the first step apart hides the second's cause, so the third's stands alone.
        if steps == 3 and self._by_step[2]:
            lasting += self._by_step[3]
        return list(dict.fromkeys(lasting))


def _cause(message: str) -> str:
    """Its line, and its words without their numbers."""
    line, _, words = message.partition(": ")
    return line + re.sub(r"\d+", "", words)

"""Measures throughput."""

import time


class RateTracker:
    def __init__(self, smooth_factor: float | None = None) -> None:
        self._memory = 0.4 if smooth_factor is None else smooth_factor
        self._began = self._asked = time.perf_counter()
        self._total = self._total_when_asked = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._total += count

    def rate(self) -> float:
        """Items a second since the last call, blended with that call's answer."""
        now = time.perf_counter()
        fresh = (self._total - self._total_when_asked) / (now - self._asked)
        self._rate = fresh if self._rate is None else fresh + self._memory * (self._rate - fresh)
        self._asked, self._total_when_asked = now, self._total
        return self._rate

    def global_rate(self) -> float:
        return self._total / (time.perf_counter() - self._began)

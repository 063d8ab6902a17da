"""The order of each replica's passes, from `torch.distributed.pipelining`'s schedules."""

import collections
import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any


@dataclass(frozen=True)
class Pass:
    stage: int
    micro_batch: int
    is_backward: bool

    @property
    def next_stage(self) -> int:
        """The one that gets its result."""
        return self.stage + (-1 if self.is_backward else 1)


def usable_count(micro_batches: int, ranks: int, stages: int) -> int:
    """An interleaved schedule has rounds of equal numbers of micro-batches."""
    while stages > ranks and micro_batches % max(1, micro_batches // ranks):
        micro_batches -= 1
    return micro_batches


@functools.cache
def passes_by_rank(ranks: int, stages: int, micro_batches: int) -> list[list[Pass]]:
    # It takes a second to import.
    from torch.distributed import pipelining

    def described(stage: int) -> Any:
        """A schedule plans from these alone."""
        return SimpleNamespace(stage_index=stage, num_stages=stages, group_size=ranks, group_rank=0)

    schedule: Any
    if stages > ranks:
        first_ranks = [described(stage) for stage in range(0, stages, ranks)]
        schedule = pipelining.ScheduleInterleaved1F1B(first_ranks, micro_batches)
    elif micro_batches >= ranks:
        schedule = pipelining.Schedule1F1B(described(0), micro_batches)
    else:  # With so few, 1F1B never gets past its warm-up, which is this.
        schedule = pipelining.ScheduleGPipe(described(0), micro_batches)
    return [_passes(schedule.pipeline_order[rank]) for rank in range(ranks)]


def _passes(actions: list[Any]) -> list[Pass]:
    """They are counted here, since 1F1B's table starts its last stage at micro-batch 1."""
    counts: collections.Counter[tuple[int, bool]] = collections.Counter()
    passes = []
    for action in filter(None, actions):
        if action.computation_type.name in ("FORWARD", "FULL_BACKWARD"):
            stage, is_backward = action.stage_index, action.computation_type.name != "FORWARD"
            passes.append(Pass(stage, counts[stage, is_backward], is_backward))
            counts[stage, is_backward] += 1
    return passes

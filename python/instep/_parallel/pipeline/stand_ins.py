"""What a stage has in place of other stages' tensors, while it runs the code around its blocks.

Each has a number, which the device passes on to all that follows from it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from instep._base.native import core
from instep._base.trees import leaves_of
from instep._parallel.lending import Loan
from instep._parallel.pipeline.partition import EVERY_STAGE, Slot
from instep._runtime import job
from instep._sharding.layout import layout_or_whole

_BLOCK = 0


def _stand_in(number: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    value = torch.full((), math.nan if dtype.is_floating_point else 0.0, device=job.device())
    core.mark_stand_in(value, number)
    return value.to(dtype).expand(tuple(shape))


def stand_in_for_block(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _stand_in(_BLOCK, shape, dtype).clone()  # It may be written to.


class StandIns:
    def __init__(self, slots: list[Slot]) -> None:
        self._slots = slots

    def loans(self) -> list[Loan]:
        loans = []
        for number, slot in enumerate(self._slots, _BLOCK + 1):
            x = _stand_in(number, layout_or_whole(slot.tensor).whole_shape, slot.tensor.dtype)
            loans.append((slot.table, slot.name, x if slot.is_parameter else x.clone()))
        return loans

    def refuse_in(self, result: object, stage: int) -> None:
        number = core.stand_in_behind([x for x in leaves_of(result) if isinstance(x, Tensor)])
        if number == _BLOCK:
            raise RuntimeError(
                f"Stage {stage} of the pipeline uses the output of another stage's block, and only "
                'the last of those passes on. Give the pipeline\'s replicas to "data".'
            )
        if number > _BLOCK:
            slot = self._slots[number - _BLOCK - 1]
            raise RuntimeError(
                f"Stage {stage} of the pipeline uses what follows from {slot.path}.{slot.name}, "
                "which another stage has. To lend that to all, give parallelize "
                f'plan={{"{slot.path}": "{EVERY_STAGE}"}}.'
            )

"""One stage's part of a forward pass, by the model's own code.

The model is called as ever. Earlier stages' blocks are skipped: the last of them returns what its
stage has sent. The first block of a later stage ends the call.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from instep._parallel.calls import Call
from instep._parallel.pipeline.parcel import take_apart
from instep._parallel.pipeline.stand_ins import stand_in_for_block

_ORDER_CURE = 'A pipeline needs each block called once, in order. Give its replicas to "data".'


class _StageEndedError(Exception):
    pass


class ForwardPass:
    def __init__(
        self,
        blocks: range,
        is_last: bool,
        received: Any,
        before_own_blocks: Callable[[], None],
    ) -> None:
        self._blocks, self._is_last = blocks, is_last
        self._received = received
        self._before_own_blocks = before_own_blocks
        self._next = 0
        self._result: Any = None

    def run(self, call_model: Callable[[], Any]) -> Any:
        """Returns its last block's output, or on the last stage the model's."""
        with contextlib.suppress(_StageEndedError):
            output = call_model()
            if self._is_last and self._next == self._blocks.stop:
                return output
            raise RuntimeError(f"The model never called its block {self._next}. {_ORDER_CURE}")
        return self._result

    def call_block(self, index: int, call: Call, args: Any, kwargs: Any) -> Any:
        if index != self._next:
            raise RuntimeError(
                f"The model called its block {index} in place of {self._next}. {_ORDER_CURE}"
            )
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            raise RuntimeError(
                "A reentrant checkpoint around a block hides it from the pipeline. Pass "
                "use_reentrant=False."
            )
        self._next += 1
        if index == self._blocks.stop:
            raise _StageEndedError
        if index < self._blocks.start - 1:
            description, _ = take_apart(self._received)
            return description.filled(
                [stand_in_for_block(x.shape, x.dtype) for x in description.blanks]
            )
        if index < self._blocks.start:
            self._before_own_blocks()  # Not inside one, which a checkpoint may run again.
            return self._received
        output = call(*args, **kwargs)
        if index + 1 == self._blocks.stop and not self._is_last:
            # The code between two blocks may write to it, and the next stage runs that too.
            description, tensors = take_apart(output)
            self._result = description.filled([x.clone() for x in tensors])
        return output

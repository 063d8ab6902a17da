"""One replica's way through a schedule: its passes, and the messages between them."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from instep._base.native import core
from instep._parallel.backward import backward
from instep._parallel.pipeline.links import Links
from instep._parallel.pipeline.parcel import Description, take_apart
from instep._parallel.pipeline.partition import Partition
from instep._parallel.pipeline.schedule import Pass, passes_by_rank

# Takes a stage, a micro-batch and what the stage before has sent. On the last, it gives the loss.
Forward = Callable[[int, int, Any], Any]


class Run:
    def __init__(
        self,
        partition: Partition,
        links: Links,
        kinds: Sequence[Hashable],
        known: dict[Hashable, Description],
        trains: bool,
    ) -> None:
        """Micro-batches of one kind give results of one shape, so each kind is described once."""
        self._partition, self._links, self._kinds, self._known = partition, links, kinds, known
        group = partition.group
        everyones = [
            [each for each in passes if trains or not each.is_backward]
            for passes in passes_by_rank(group.size, partition.stage_count, len(kinds))
        ]
        self._passes, self._trains = everyones[group.rank], trains
        # Each peer's messages come in the order of its passes, which may not be that of their use.
        self._coming = [
            deque(x for x in passes if self._receiver_of(x) == group.rank) for passes in everyones
        ]
        self._arrived: dict[Pass, list[Tensor]] = {}
        # By stage and micro-batch, until the backward pass.
        self._inputs: dict[tuple[int, int], list[Tensor]] = {}
        self._outputs: dict[tuple[int, int], list[Tensor]] = {}

    def go(self, forward: Forward) -> None:
        for each in self._passes:
            results = self._backward(each) if each.is_backward else self._forward(each, forward)
            if (receiver := self._receiver_of(each)) is not None:
                self._links.send(results, receiver)
            del results
            # Each pass is then a program that repeats. The head stays with its backward pass.
            if receiver is not None or each.is_backward or not self._trains:
                core.sync(False)

    def _receiver_of(self, each: Pass) -> int | None:
        is_inside = 0 <= each.next_stage < self._partition.stage_count
        return self._partition.rank_of(each.next_stage) if is_inside else None

    def _forward(self, each: Pass, forward: Forward) -> list[Tensor]:
        stage, micro_batch = key = each.stage, each.micro_batch
        inputs, received = [], None
        if stage > 0:
            inputs = self._result_of(Pass(stage - 1, micro_batch, is_backward=False))
            description = self._known["received", stage - 1, self._kinds[micro_batch]]
            for x, blank in zip(inputs, description.blanks, strict=True):
                x.requires_grad_(blank.requires_grad)
            received = description.filled([x.clone() for x in inputs])  # They may be written to.
        description, outputs = take_apart(forward(stage, micro_batch, received))
        if self._trains:
            self._inputs[key] = [x for x in inputs if x.requires_grad]
            self._outputs[key] = [x for x in outputs if x.requires_grad]
        if (receiver := self._receiver_of(each)) is not None:
            self._announce(each, description, receiver)
        return outputs

    def _announce(self, each: Pass, description: Description, receiver: int) -> None:
        key = "sent", each.stage, self._kinds[each.micro_batch]
        if key not in self._known:
            self._links.send_object(description, receiver)
        if self._known.setdefault(key, description) != description:
            raise RuntimeError(
                f"Stage {each.stage} of the pipeline gave other shapes, dtypes or Python values "
                "than for a batch like this one. Have blocks return tensors, whose shapes follow "
                "from the batch's."
            )

    def _backward(self, each: Pass) -> list[Tensor]:
        stage, micro_batch = key = each.stage, each.micro_batch
        grads = None
        if stage + 1 < self._partition.stage_count:
            grads = self._result_of(Pass(stage + 1, micro_batch, is_backward=True))
        if outputs := self._outputs.pop(key):
            backward(outputs, grads)
        return [torch.zeros_like(x) if x.grad is None else x.grad for x in self._inputs.pop(key)]

    def _result_of(self, wanted: Pass) -> list[Tensor]:
        sender = self._partition.rank_of(wanted.stage)
        while wanted not in self._arrived:
            each = self._coming[sender].popleft()
            like: Sequence[Any]
            if each.is_backward:
                like = self._outputs[each.next_stage, each.micro_batch]
            else:
                key = "received", each.stage, self._kinds[each.micro_batch]
                if key not in self._known:
                    self._known[key] = self._links.receive_object(sender)
                like = self._known[key].blanks
            self._arrived[each] = self._links.receive([(x.shape, x.dtype) for x in like], sender)
        return self._arrived.pop(wanted)

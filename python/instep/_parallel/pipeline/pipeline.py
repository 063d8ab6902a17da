"""A model whose blocks are divided among stages."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from instep._base.native import core
from instep._base.trees import leaves_of
from instep._parallel.axes import Axes
from instep._parallel.calls import Call, wrap_call
from instep._parallel.expert.balance import Balance, routers_of, wants_router_logits
from instep._parallel.pipeline.holdings import Holdings
from instep._parallel.pipeline.links import Links
from instep._parallel.pipeline.parcel import Description, take_apart
from instep._parallel.pipeline.partition import Partition
from instep._parallel.pipeline.run import Run
from instep._parallel.pipeline.schedule import usable_count
from instep._parallel.pipeline.stage import ForwardPass
from instep._parallel.tensor.reseeding import agree_if_seeded
from instep._runtime import job
from instep._runtime.collectives import broadcast, broadcast_object, gather_objects

# The device's generator counts random ops. Each stage gets so many for each micro-batch.
_DRAWS = 1 << 14
_MOST_KINDS = 1024

# The positional and the named arguments of one call of the model.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Pipeline:
    def __init__(
        self, partition: Partition, holdings: Holdings, axes: Axes, balance: Balance
    ) -> None:
        self._partition, self._holdings = partition, holdings
        self._axes, self._balance = axes, balance
        self._links = Links(axes.pipeline)
        self._descriptions: dict[Hashable, Description] = {}
        self._kinds: set[Hashable] = set()
        self._is_running = False
        self._pass: ForwardPass | None = None
        self._last_rank = axes.pipeline.size - 1

    def install(self, model: nn.Module) -> None:
        """After all else that wraps a call, so that a block which is skipped gathers nothing."""
        for index, block in enumerate(self._partition.blocks):
            wrap_call(block, lambda call, i=index: functools.partial(self._call_block, i, call))  # type: ignore[misc]
        for each in self._partition.ancestors:
            wrap_call(each, lambda call, x=each: functools.partial(self._call_model, x, call))  # type: ignore[misc]
        for router, place in routers_of(model).items():
            router.register_forward_hook(functools.partial(_note_logits, self._balance, place))

    def usable_count(self, micro_batches: int) -> int:
        return usable_count(micro_batches, self._axes.pipeline.size, self._partition.stage_count)

    def run(
        self,
        model: nn.Module,
        calls: Sequence[Arguments],
        finish: Callable[[int, Callable[[], Any]], Any],
    ) -> None:
        """Both passes of each micro-batch, or without autograd the first alone.

        On the last stage, `finish` gets a micro-batch's number and what gives the model's output,
        and returns the loss.
        """
        trains, stages = torch.is_grad_enabled(), self._partition.stage_count
        agree_if_seeded(self._axes.peers)
        generator = core.default_generator(core.current_index())
        first_draw = generator.get_offset()
        state = _state_of(model)
        kinds = [(state, _kind_of(each)) for each in calls]
        self._remember(kinds)

        def forward(stage: int, micro_batch: int, received: Any) -> Any:
            # All draw alike before the blocks, and each its own numbers in them.
            start = first_draw + micro_batch * stages * _DRAWS
            generator.set_offset(start)
            own_draws = functools.partial(generator.set_offset, start + stage * _DRAWS)
            output = functools.partial(
                self._forward, model, calls[micro_batch], stage, received, own_draws
            )
            result = finish(micro_batch, output) if stage + 1 == stages else output()
            self._holdings.stand_ins.refuse_in(result, stage)
            return result

        run = Run(self._partition, self._links, kinds, self._descriptions, trains)
        try:
            self._is_running = True
            with self._holdings.as_a_stage(self._links):
                core.sync(False)
                run.go(forward)
                if trains:
                    found = gather_objects(self._holdings.with_gradients(), self._axes.pipeline)
                    self._holdings.settle_gradients(found, self._links)
        finally:
            self._is_running = False
            generator.set_offset(first_draw + len(calls) * stages * _DRAWS)

    def from_last_stage(self, nest: Any) -> Any:
        """What that one passes, on all."""
        own, tensors = take_apart(nest)
        description = broadcast_object(own, self._last_rank, self._axes.pipeline)
        if self._axes.pipeline.rank != self._last_rank:
            blanks = description.blanks
            tensors = [torch.zeros(x.shape, dtype=x.dtype, device=job.device()) for x in blanks]
        return description.filled(broadcast(tensors, self._last_rank, self._axes.pipeline))

    def _forward(
        self,
        model: nn.Module,
        arguments: Arguments,
        stage: int,
        received: Any,
        before_own_blocks: Callable[[], Any],
    ) -> Any:
        """Between stages goes a block's output, with the routers' logits so far."""
        args, kwargs = arguments
        block_output, logits = received or (None, [])
        blocks = range(*self._partition.bounds[stage : stage + 2])
        is_last = stage + 1 == self._partition.stage_count
        balances = any(wants_router_logits(x, kwargs) for x in self._partition.ancestors)
        try:
            self._balance.logits = logits if balances else None
            self._pass = ForwardPass(blocks, is_last, block_output, before_own_blocks)
            output = self._pass.run(lambda: model(*args, **kwargs))
        finally:
            self._pass = self._balance.logits = None
        if not is_last:
            return output, logits
        _refuse_partial_lists(output, len(logits))
        return output

    def _remember(self, kinds: Sequence[Hashable]) -> None:
        """All stages meet the same kinds, and so forget together."""
        if len(self._kinds) > _MOST_KINDS:
            self._kinds.clear()
            self._descriptions.clear()
        self._kinds.update(kinds)

    def _call_block(self, index: int, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._pass:
            return self._pass.call_block(index, call, args, kwargs)
        if self._is_running:  # A checkpoint runs it again.
            return call(*args, **kwargs)
        raise RuntimeError(
            "This block belongs to one stage of a pipeline. Call the model that holds it, or "
            "instep.forward_backward."
        )

    def _call_model(self, model: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running:
            return call(*args, **kwargs)
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A pipeline's passes take turns, so it trains only through loss = "
                "instep.forward_backward(model, batch, micro_batches=N). To evaluate, call it "
                "under torch.no_grad()."
            )
        if any(hasattr(each, "get_seq_length") for each in (*args, *kwargs.values())):
            raise ValueError(
                "Each stage of a pipeline would see only its own layers' part of a cache. Pass "
                "use_cache=False."
            )
        outputs = []

        def keep(_micro_batch: int, output: Callable[[], Any]) -> Any:
            outputs.append(output())
            return outputs

        self.run(model, [(args, kwargs)], keep)
        return self.from_last_stage(outputs[0] if outputs else None)


def _note_logits(balance: Balance, place: int, _router: nn.Module, _args: Any, output: Any) -> None:
    if balance.logits is not None:
        balance.logits.append(output[place] if isinstance(output, tuple) else output)


def _refuse_partial_lists(output: Any, router_count: int) -> None:
    for name in "hidden_states", "attentions", "router_logits":
        found = getattr(output, name, None)
        if isinstance(found, tuple) and (name != "router_logits" or len(found) != router_count):
            raise ValueError(
                f"The {name} of a pipeline would be those of its last stage alone. Turn "
                f"output_{name} off."
            )


def _state_of(model: nn.Module) -> Hashable:
    """All besides the batch that may decide what one stage sends to the next."""
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("xla") and torch.get_autocast_dtype("xla"),
        model.training,
        wants_router_logits(model, {}),
        hash(tuple((x.requires_grad, x.dtype) for x in model.parameters())),
    )


def _kind_of(arguments: Arguments) -> Hashable:
    def of_leaf(x: Any) -> Hashable:
        if isinstance(x, Tensor):
            return x.shape, x.dtype, x.requires_grad
        return x if isinstance(x, bool | int) else type(x).__name__

    return tuple(arguments[1]), tuple(map(of_leaf, leaves_of(arguments)))

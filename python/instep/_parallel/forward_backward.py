"""`instep.forward_backward`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from instep._base.trees import move
from instep._parallel.backward import backward
from instep._parallel.data.reducer import pausing, reductions_of
from instep._parallel.micro_batches import cut, rows_of
from instep._parallel.models import spreads_of
from instep._parallel.pipeline.pipeline import Arguments
from instep._parallel.weighing import Weighing, Weight
from instep._runtime import job
from instep._runtime.collectives import all_reduce
from instep._runtime.mesh import Group


def forward_backward(
    model: nn.Module,
    batch: Any,
    micro_batches: int = 1,
    loss: Callable[[Any, Any], Tensor] | None = None,
    weight: Weight | None = None,
) -> Tensor:
    """Adds the gradient of the whole batch's loss, in any layout. Returns that loss, on all.

    `batch` is this replica's, and is cut into at most `micro_batches`. A micro-batch's loss is
    `model(**micro_batch).loss`, or `loss(output, micro_batch)`, and must be a mean. It counts by
    its cross entropy's labels, or else by its rows, or by `weight(micro_batch)`.

    Under `torch.no_grad()` it only evaluates.
    """
    _check(model, batch, micro_batches, loss)
    parameters = list(model.parameters())
    spread = next(iter(spreads_of(parameters)), None)
    data = spread.data if spread else Group((job.ordinal(),), 0)
    pipeline = spread.pipeline if spread else None
    batch = move(batch, parameters[0].device) if parameters else batch
    count = min(micro_batches, rows_of(batch)) if micro_batches > 1 else 1
    if data.size > 1 and micro_batches > 1:  # Each pass may hold collectives.
        count = int(all_reduce(torch.tensor(count, device="cpu"), "min", data))
    parts = cut(batch, pipeline.usable_count(count) if pipeline else count)
    calls = [_arguments_for(model, each, takes_all=loss is None) for each in parts]
    weighing = Weighing(parts, data, weight, model, loss)
    total = None

    def finish(index: int, output: Callable[[], Any]) -> Tensor:
        nonlocal total
        share = weighing.share_of(index, lambda: _loss_of(output(), parts[index], loss))
        total = share.detach() if total is None else total + share.detach()
        return share

    reductions = reductions_of(parameters)
    if spread and pipeline:
        spread.note_inputs(batch)
        with pausing(reductions):
            pipeline.run(model, calls, finish)
        for reduction in reductions if torch.is_grad_enabled() else ():
            if not reduction.is_paused():
                reduction.reduce()
    else:
        for index, (args, kwargs) in enumerate(calls):
            with pausing(reductions if index + 1 < len(calls) else ()):
                share = finish(index, lambda: model(*args, **kwargs))  # noqa: B023
                if torch.is_grad_enabled():
                    backward([share])
                elif share.device.type == "xla":
                    job.sync()
    if total is not None and data.size > 1:
        total = all_reduce(total, "mean", data)
    return pipeline.from_last_stage(total) if pipeline else total  # type: ignore[return-value]


def _check(model: nn.Module, batch: Any, micro_batches: int, loss: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"forward_backward takes a torch.nn.Module, not {type(model).__name__}.")
    if type(micro_batches) is not int or micro_batches < 1:
        raise ValueError(f"micro_batches must be a positive integer, not {micro_batches!r}.")
    if not isinstance(batch, Mapping | tuple | list | Tensor):
        raise TypeError(
            f"forward_backward takes a dict, a tuple or a tensor, not {type(batch).__name__}."
        )
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of the output and the batch, not {loss!r:.80}.")
    if isinstance(batch, Mapping) and batch.get("num_items_in_batch") is not None:
        raise ValueError(
            "forward_backward counts the labels itself. Leave num_items_in_batch out of the batch."
        )


def _arguments_for(model: nn.Module, batch: Any, takes_all: bool) -> Arguments:
    """What the model has no parameter for is meant for the loss."""
    if isinstance(batch, Tensor):
        return (batch,), {}
    if not isinstance(batch, Mapping):
        return tuple(batch if takes_all else batch[:1]), {}
    known = inspect.signature(model.forward).parameters
    takes_all |= any(each.kind is each.VAR_KEYWORD for each in known.values())
    return (), {key: value for key, value in batch.items() if takes_all or key in known}


def _own_loss(output: Any) -> Any:
    """Its `loss`, or the one number in a tuple such as (logits, loss)."""
    if isinstance(output, Mapping):
        return output.get("loss")
    items = output if type(output) in (tuple, list) else ()
    numbers = [x for x in items if isinstance(x, Tensor) and not x.dim()]
    return numbers[0] if len(numbers) == 1 else getattr(output, "loss", output)


def _loss_of(output: Any, batch: Any, function: Callable[[Any, Any], Tensor] | None) -> Tensor:
    loss = function(output, batch) if function else _own_loss(output)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = (
            f"has shape {list(loss.shape)}"
            if isinstance(loss, Tensor)
            else f"is a {type(loss).__name__}"
        )
        raise ValueError(
            f"forward_backward needs one number as the loss, and this {found}. Put labels in the "
            "batch, or pass loss=lambda output, batch: ..."
        )
    return loss.reshape(())

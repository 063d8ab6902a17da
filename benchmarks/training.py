"""The training step of every contender that uses PyTorch."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from settings import BETAS, DECAY, EPSILON, RATE

Context = Callable[[], contextlib.AbstractContextManager]


def training_step(
    model: nn.Module,
    *,
    fused: bool | None = True,
    context: Context = contextlib.nullcontext,
    autocast: bool = False,
    clips_and_reads: bool = False,
) -> Callable[..., Tensor]:
    """Returns a function that takes a batch on the CPU, trains on it and returns the loss."""
    device = next(model.parameters()).device
    # One fused call cannot mix DTensors with plain tensors.
    by_type: dict[type, list[Tensor]] = {}
    for parameter in model.parameters():
        by_type.setdefault(type(parameter), []).append(parameter)
    groups = [{"params": parameters} for parameters in by_type.values()]
    optimizer = torch.optim.AdamW(groups, RATE, BETAS, EPSILON, DECAY, fused=fused)

    def step(*batch: Tensor) -> Tensor:
        with context():
            with (
                torch.autocast(device.type, torch.bfloat16)
                if autocast
                else contextlib.nullcontext()
            ):
                loss = model(*(x.to(device) for x in batch))
            loss.backward()
        if clips_and_reads:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach().cpu() if clips_and_reads else loss.detach()

    return step

"""Refuses optimizers that would treat a bare shard as if it were a whole parameter."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from instep._sharding.divided_optimizer import DividedOptimizer
from instep._sharding.shard import is_bare

ELEMENTWISE = (
    optim.ASGD,
    optim.SGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
)


def check_suits_shards(optimizer: Optimizer) -> None:
    # A divided one leaves the shards to another, which comes here in its turn.
    if type(optimizer) in ELEMENTWISE or isinstance(optimizer, DividedOptimizer):
        return
    groups = [group for group in optimizer.param_groups if any(map(is_bare, group["params"]))]
    if not groups:
        return
    kind = type(optimizer)
    try:
        suits = all(_is_elementwise(optimizer, group) for group in groups)
    except Exception as error:  # Anyone's code, on arguments that we guessed.
        raise ValueError(
            f"{kind.__name__} could not be tried on a small CPU tensor ({error!r}), so it may not "
            "be right for the shards that this replica holds. Keep its constructor's arguments in "
            "its `defaults`, use an optimizer such as AdamW or SGD, or split the model with "
            "instep.parallelize."
        ) from error
    if not suits:
        raise ValueError(
            f"{kind.__name__} updates an element with regard to the others, but this replica holds "
            "only shards of its parameters. Use an elementwise optimizer such as AdamW or SGD, or "
            "split the model with instep.parallelize."
        )


def _is_elementwise(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Tries a new one like it on a matrix, and on the matrix's first rows."""
    weight = torch.linspace(0.5, 4, 24, dtype=torch.float64, device="cpu").view(6, 4)
    whole, part = _change(optimizer, group, weight), _change(optimizer, group, weight[:2])
    if not whole.any():
        raise ValueError("its steps changed nothing")
    return torch.allclose(whole[:2], part, rtol=1e-6, atol=0)


@torch.enable_grad()
def _change(like: Optimizer, group: dict[str, Any], weight: Tensor) -> Tensor:
    accepted = inspect.signature(type(like)).parameters
    options = {name: value for name, value in like.defaults.items() if name in accepted}
    parameter = nn.Parameter(weight.clone())
    optimizer = type(like)([parameter], **options)
    # What it does may hang on options that are not among its defaults.
    vars(optimizer).update(_plain(vars(like)))
    optimizer.param_groups[0].update(_plain(group))
    if optimizer.param_groups[0].get("lr") == 0:  # As at the start of a warm-up.
        optimizer.param_groups[0]["lr"] = 1e-3

    def closure() -> float:
        loss = (parameter * weight).sin().sum()
        (parameter.grad,) = torch.autograd.grad(loss, parameter)
        return loss.item()

    for _ in range(3):
        closure()
        optimizer.step(torch.enable_grad()(closure))
    return parameter.detach() - weight


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in options.items() if isinstance(x, bool | int | float | str)}

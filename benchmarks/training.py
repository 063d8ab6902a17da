"""Times the training of one model by Instep and by a peer on the CPU."""

import argparse
import contextlib
import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gpt import SIZES
from timing import Times, interleave, speedup

STEPS_IN_A_ROUND = {"tiny": 20, "small": 3, "wide": 2}

Context = Callable[[], contextlib.AbstractContextManager]


def parse_options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=7)
    return parser.parse_args()


def trainer(
    model: nn.Module, rows: Tensor, size: str, context: Context = contextlib.nullcontext
) -> Callable[[], float]:
    """Returns a function that trains for one round."""
    device = next(model.parameters()).device
    # One fused call cannot mix DTensors with plain tensors.
    by_type: dict[type, list[Tensor]] = {}
    for parameter in model.parameters():
        by_type.setdefault(type(parameter), []).append(parameter)
    groups = [{"params": parameters} for parameters in by_type.values()]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, fused=device.type == "cpu")

    def train() -> float:
        for _ in range(STEPS_IN_A_ROUND[size]):
            with context():
                loss = model(rows.to(device))
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return train


def race(ours: Callable[[], float], peer: Callable[[], float], rounds: int) -> Times:
    torch.testing.assert_close(ours(), peer(), rtol=1e-4, atol=0)  # This compiles too.
    return interleave({"instep": ours, "peer": peer}, rounds)


def table_cells(size: str, times: Times) -> str:
    """The model, each side's milliseconds for a step, and Instep's speed."""
    ours, peer = (1e3 * statistics.median(each) / STEPS_IN_A_ROUND[size] for each in times.values())
    return f"{size} | {ours:.1f} | {peer:.1f} | {speedup(times['instep'], times['peer'])}"

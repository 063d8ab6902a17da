"""Steps that all replicas take, and that fail on all of them or on none."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from instep._runtime import job
from instep._runtime.collectives import all_gather, gather_objects

T = TypeVar("T")

_LONGEST_NAME = 37  # Odd enough that no other collective passes for this one.


def meet(call: str) -> None:
    """Checks that every replica is in `call`."""
    advice = f"Every replica must call {call}"
    if call == "instep.save":
        advice += ', or pass writers="each" to save without the others'
    elif call == "instep.load":
        advice += ", or pass alone=True to load without the others"
    name = torch.tensor([list(call.ljust(_LONGEST_NAME).encode())], dtype=torch.uint8, device="cpu")
    try:
        calls = [bytes(row).decode().strip() for row in all_gather(name).tolist()]
    except dist.DistError as error:
        if " raised " in str(error):
            raise  # A peer's own failure is the cause to report.
        raise RuntimeError(f"{advice}. {error}") from error
    for ordinal, other in enumerate(calls):
        if other != call:
            raise RuntimeError(f"{advice}, but replica {ordinal} called {other}.")


def on_all(step: Callable[[], T]) -> list[T]:
    """Every replica's result."""
    result, own = None, None
    try:
        result = step()
    except dist.DistError:
        raise
    except Exception as error:
        own = error
    outcomes = gather_objects((result, own and (_builtin_kind(own), str(own))))
    if own is not None:
        raise own
    for ordinal, (_, failure) in enumerate(outcomes):
        if failure:
            raise failure[0](f"{failure[1]} (on replica {ordinal})")
    return [result for result, _ in outcomes]  # type: ignore[misc]


def on_first(step: Callable[[], T]) -> T:
    """The first replica's result, on all."""
    return on_all(lambda: step() if job.ordinal() == 0 else None)[0]  # type: ignore[return-value]


def _builtin_kind(error: Exception) -> type[Exception]:
    """What the peers raise, so that one `except` clause serves all replicas."""
    kinds = FileNotFoundError, OSError, ValueError, TypeError
    return next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)

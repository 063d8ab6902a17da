"""What replaces Lightning's functions."""

import contextvars
from typing import Any

# True inside the optimizer's step of a strategy for one XLA device.
steps_alone = contextvars.ContextVar("steps_alone", default=False)


def step_alone(original: Any, *args: Any, **kwargs: Any) -> Any:
    token = steps_alone.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        steps_alone.reset(token)


def note_sigterm(original: Any, connector: Any, *args: Any) -> None:
    if agreement := _agreement_of(connector.trainer):
        agreement.note()
    else:
        original(connector, *args)


def agree_on_sigterm(original: Any, loop: Any) -> None:
    if agreement := _agreement_of(loop.trainer):
        agreement.reach()
    else:
        original(loop)


def _agreement_of(trainer: Any) -> Any:
    """InstepStrategy has one while it fits on several replicas."""
    return getattr(trainer.strategy, "sigterm_agreement", None)

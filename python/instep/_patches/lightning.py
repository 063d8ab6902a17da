"""What replaces Lightning's functions."""

import contextvars
from typing import Any

import torch.distributed as dist

from instep._runtime.preemption import is_true_of_any

# True inside the optimizer's step of a strategy for one XLA device.
steps_alone = contextvars.ContextVar("steps_alone", default=False)


def step_alone(original: Any, *args: Any, **kwargs: Any) -> Any:
    token = steps_alone.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        steps_alone.reset(token)


class SigtermAgreement:
    """Makes a SIGTERM stop all of a Trainer's replicas at one batch."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._has_come = False

    def note(self) -> None:
        self._has_come = True

    def reach(self) -> None:
        """All replicas call it to hear of each other's signals, as they do before each batch."""
        if is_true_of_any(self._has_come):
            self._has_come, self.trainer._signal_connector.received_sigterm = False, True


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


def _agreement_of(trainer: Any) -> SigtermAgreement | None:
    """InstepStrategy has one while it fits on several replicas. Lightning's own get one here."""
    strategy = trainer.strategy
    agreement: SigtermAgreement | None = getattr(strategy, "sigterm_agreement", None)
    if hasattr(type(strategy), "sigterm_agreement"):
        return agreement
    # Only then does the training loop ask.
    is_asked = dist.is_initialized() and trainer.world_size > 1 and trainer.state.fn == "fit"
    if not is_asked or strategy.root_device.type != "xla":
        return None
    if agreement is None or agreement.trainer is not trainer:
        agreement = strategy.sigterm_agreement = SigtermAgreement(trainer)
    return agreement

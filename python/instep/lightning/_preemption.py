"""Makes a SIGTERM stop all of a Trainer's replicas at one batch, with a checkpoint."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info


@contextlib.contextmanager
def agreeing_on_sigterm(trainer: Any) -> Iterator[Callable[[], None]]:
    """Yields what all replicas call to hear of each other's signals, as they do before each batch.

    Lightning would make a collective inside the signal's handler, in the middle of a step, and
    each replica would stop at the batch in which its own signal came.
    """
    connector, loop = trainer._signal_connector, trainer.fit_loop.epoch_loop
    signals: list[int] = []

    def agree() -> None:
        has_come = trainer.strategy.reduce_boolean_decision(bool(signals), all=False)
        connector.received_sigterm |= has_come

    def note(number: int, _frame: Any) -> None:
        signals.append(number)

    replaced = (connector, "_sigterm_notifier_fn", note), (loop, "_broadcast_sigterm_tensor", agree)
    for owner, name, function in replaced:
        getattr(owner, name)  # A Lightning that has dropped it must not go unnoticed.
        setattr(owner, name, function)
    try:
        yield agree
    finally:
        for owner, name, _ in replaced:
            delattr(owner, name)


def save_for_resuming(trainer: Any) -> None:
    """Where the Trainer keeps its checkpoints, unless a callback has seen to it."""
    callbacks = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
    if not callbacks or any(each.save_on_exception for each in callbacks):
        return
    callback = next((each for each in callbacks if each.save_last), callbacks[0])
    if callback.save_last is True and not callback.save_weights_only:
        callback._save_last_checkpoint(trainer, callback._monitor_candidates(trainer))
        path = callback.last_model_path
    else:
        path = os.path.join(str(callback.dirpath), f"preempted-step={trainer.global_step}.ckpt")
        trainer.save_checkpoint(path)
    rank_zero_info(f"Preempted. To go on, pass ckpt_path={path!r} to fit.")

"""The checkpoint that a Trainer saves after a SIGTERM."""

import os
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info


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

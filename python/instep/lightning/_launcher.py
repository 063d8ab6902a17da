"""Starts the replicas for `devices=N`, and brings back what the first one ends with."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from lightning.fabric.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.trainer.call import _interrupt
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from instep import _job, _spawn


class Launcher(_MultiProcessingLauncher):
    """Fabric knows by the base class that `launch()` must be given a function."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._trainer: Any = None

    @property
    def has_been_interrupted(self) -> bool:
        return self._trainer is not None and self._trainer.interrupted

    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def launch(
        self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any
    ) -> Any:
        call = functools.partial(function, *args, **kwargs)
        if _job.world_size() > 1:  # A callback's own call, such as the tuner's, in a replica.
            return call()
        if trainer is None:
            return _spawn.spawn(functools.partial(_first_result, call), self._count, "fork")[0]
        self._trainer = trainer
        outcomes = _spawn.spawn(functools.partial(_run_trainer, call, trainer), self._count, "fork")
        _adopt(trainer, outcomes[0])
        if outcomes[0]["was_preempted"]:
            raise SIGTERMException
        results = outcomes[0]["results"]
        if trainer.state.fn == TrainerFn.PREDICTING and results is not None:
            shares = [
                outcome["results"] for outcome in outcomes[:: trainer.strategy.tensor_parallel]
            ]
            return _join_predictions(shares, outcomes[0]["loaders"])
        return results

    def kill(self, signum: int) -> None:
        """The replicas end with `launch`."""


def _first_result(call: Callable[[], Any]) -> Any:
    result = call()
    return result if _job.ordinal() == 0 else None


def _run_trainer(call: Callable[[], Any], trainer: Trainer) -> dict[str, Any]:
    try:
        outcome = {"results": call(), "was_preempted": False}
    except SIGTERMException as exception:
        # Lightning tells the callbacks in the launcher alone, which has nothing to save.
        _interrupt(trainer, exception)
        trainer._teardown()
        outcome = {"results": None, "was_preempted": True}
    if _job.ordinal() != 0:
        return outcome
    return outcome | {
        "weights": trainer.lightning_module.state_dict(),
        "state": trainer.state,
        "progress": trainer.fit_loop.state_dict()
        if trainer.state.fn == TrainerFn.FITTING
        else None,
        "loaders": len(trainer.num_predict_batches),
        "metrics": (trainer.callback_metrics, trainer.logged_metrics),
        "versions": [logger.version for logger in _numbered_loggers(trainer)],
        "callbacks": {
            callback.state_key: callback.state_dict()
            for callback in trainer.callbacks  # type: ignore[attr-defined]
        },
    }


def _numbered_loggers(trainer: Trainer) -> list[Any]:
    """Left alone, these would name the next free folder, not the one that the replicas wrote."""
    return [each for each in trainer.loggers if isinstance(each, CSVLogger | TensorBoardLogger)]


def _adopt(trainer: Any, outcome: dict[str, Any]) -> None:
    _load_weights(trainer.lightning_module, outcome["weights"])
    trainer.state = outcome["state"]
    trainer.callback_metrics.update(outcome["metrics"][0])
    trainer.logged_metrics.update(outcome["metrics"][1])
    for logger, version in zip(_numbered_loggers(trainer), outcome["versions"], strict=False):
        logger._version = version
    if outcome["progress"] is None:
        return
    trainer.fit_loop.load_state_dict(outcome["progress"])
    for callback in trainer.callbacks:
        if state := outcome["callbacks"].get(callback.state_key):
            if isinstance(callback, ModelCheckpoint):
                callback.dirpath = state["dirpath"]  # It ignores the scores of another folder.
            callback.load_state_dict(state)


def _load_weights(module: Any, weights: dict[str, Any]) -> None:
    if not weights.keys() <= module.state_dict().keys():
        module.configure_model()
    if homeless := module.load_state_dict(weights, strict=False).unexpected_keys:
        warnings.warn(
            f"{homeless[0]} was made inside the replicas, so this process's model has no place for "
            "its trained values. Make layers in __init__ or configure_model, or load a checkpoint.",
            stacklevel=6,
        )


def _join_predictions(shares: list[list[Any]], loaders: int) -> list[Any]:
    if loaders == 1:
        return [batch for share in shares for batch in share]
    return [_join_predictions(list(each), 1) for each in zip(*shares, strict=True)]

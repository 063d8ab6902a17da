"""Starts the replicas for `devices=N`, and brings back what the first one ends with."""

import functools
from collections.abc import Callable
from typing import Any

from lightning.fabric.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.trainer.call import _interrupt
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn

from instep._launch import spawning
from instep._runtime import job


class Launcher(_MultiProcessingLauncher):
    """Fabric knows by the base class that `launch()` must be given a function."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._trainer: Any = None
        # For a checkpoint: the states of the latest fit's optimizers and schedulers.
        self.training_state: dict[str, Any] = {}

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
        if job.world_size() > 1:  # A callback's own call, such as the tuner's, in a replica.
            return call()
        if trainer is None:
            return spawning.spawn(functools.partial(_first_result, call), self._count, "fork")[0]
        self._trainer = trainer
        outcomes = spawning.spawn(
            functools.partial(_run_trainer, call, trainer), self._count, "fork"
        )
        _adopt(trainer, outcomes[0])
        self.training_state |= outcomes[0]["training_state"]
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
    return result if job.ordinal() == 0 else None


def _run_trainer(call: Callable[[], Any], trainer: Trainer) -> dict[str, Any]:
    known = _parts_of(trainer.lightning_module)
    try:
        outcome = {"results": call(), "was_preempted": False}
    except SIGTERMException as exception:
        # Lightning tells the callbacks in the launcher alone, which has nothing to save.
        _interrupt(trainer, exception)
        trainer._teardown()
        outcome = {"results": None, "was_preempted": True}
    if job.ordinal() != 0:
        return outcome
    return outcome | {
        "weights": trainer.lightning_module.state_dict(),
        "made": {
            name: part
            for name, part in _parts_of(trainer.lightning_module).items()
            if name not in known and name.rpartition(".")[0] in known
        },
        "training_state": _training_state(trainer) if trainer.state.fn == TrainerFn.FITTING else {},
        "precision": trainer.precision_plugin.state_dict(),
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


def _parts_of(module: Any) -> dict[str, Any]:
    return dict([*module.named_modules(), *module.named_parameters(), *module.named_buffers()])


def _training_state(trainer: Trainer) -> dict[str, Any]:
    return {
        "optimizer_states": [each.state_dict() for each in trainer.optimizers],
        "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
    }


def _numbered_loggers(trainer: Trainer) -> list[Any]:
    """Left alone, these would name the next free folder, not the one that the replicas wrote."""
    return [each for each in trainer.loggers if isinstance(each, CSVLogger | TensorBoardLogger)]


def _adopt(trainer: Any, outcome: dict[str, Any]) -> None:
    _add_parts(trainer.lightning_module, outcome["made"])
    trainer.lightning_module.load_state_dict(outcome["weights"], strict=False)
    trainer.precision_plugin.load_state_dict(outcome["precision"])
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


def _add_parts(module: Any, made: dict[str, Any]) -> None:
    """Those that the replicas made, as in `setup` or `configure_model`."""
    for path, part in made.items():
        parent, _, name = path.rpartition(".")
        owner = module.get_submodule(parent)
        if isinstance(part, nn.Module | nn.Parameter):
            setattr(owner, name, part)
        else:
            owner.register_buffer(name, part)


def _join_predictions(shares: list[list[Any]], loaders: int) -> list[Any]:
    if loaders == 1:
        return [batch for share in shares for batch in share]
    return [_join_predictions(list(each), 1) for each in zip(*shares, strict=True)]

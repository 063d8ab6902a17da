"""What a replica of a check runs: the script, up to its last step."""

import argparse
import collections
import functools
import importlib
import os
import pickle
import signal
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from instep import _job, _rehearsal, _replica, _step
from instep._check import libraries
from instep._check.compiler import Slice
from instep._check.files import Files
from instep._check.findings import Record
from instep._check.recompilations import Recompilations
from instep._check.weights import blank_loading
from instep._native import core
from instep._platform import find_plugin
from instep._tensor_file import PathLike
from instep._user_code import users_line


class Player:
    """A `_rehearsal.Director`. The launcher makes it, and each fork goes on with its own copy."""

    def __init__(self, options: argparse.Namespace, target: Slice, scratch: Path) -> None:
        self.files = Files(scratch)
        self._options = options
        self._slice = target
        self._scratch = scratch
        self._notes: dict[str, None] = {}
        # By the id of the optimizer, or that of None in a script that has none.
        self._steps: collections.Counter[int] = collections.Counter()
        self._recompilations = Recompilations()
        self._has_optimizer = False
        self._stopped_at: str | None = None
        self._launches_at_backward: int | None = None

    def record_path(self, ordinal: int) -> Path:
        return self._scratch / f"record-{ordinal}"

    def prepare(self, cast: list[int]) -> None:
        """Before the replica joins."""
        signal.signal(signal.SIGTERM, self._give_up)
        if self._options.json:
            os.dup2(2, 1)
        # A script that is cut short removes none of its temporary files.
        os.environ["TMPDIR"] = tempfile.tempdir = str(self._scratch)
        os.environ["INSTEP_CACHE"] = ""
        core.rehearse(self._slice.devices, cast, find_plugin("cpu"))
        libraries.meet_in_file(self._scratch / "store")

    def play(self) -> None:
        importlib.import_module("instep.compat")
        _rehearsal.director = self
        self.files.install()
        libraries.withhold_saves(self.files)
        self._watch_steps()
        try:
            _replica.run_script(self._options.script, self._options.args)
            self._end()
        except BaseException:
            self._write_record()
            raise

    def become_replica(self, work: Callable[[], Any], count: int | None) -> NoReturn:
        if count not in (None, size := _job.world_size()):
            raise ValueError(
                f"The script starts {count} replicas, and {self._slice.name} has {size} "
                f"devices. Start {size}, or check another slice."
            )
        work()
        self._end()

    def count_step(self, optimizers: Iterable[Optimizer | None]) -> None:
        self._steps.update(map(id, optimizers))
        self._recompilations.note(self._steps_done(), core.rehearsal()["recompilations"])
        if self._steps_done() >= self._options.steps:
            self._stopped_at = users_line()
            self._stop()

    def could_hold(self, parameters: Iterable[Tensor]) -> bool:
        return sum(parameter.nbytes for parameter in parameters) <= self._slice.device_bytes

    def withhold(self, name: str) -> None:
        self.files.withheld[name] = None

    def loading_of(self, model: nn.Module, weights: PathLike | None) -> Callable[[], None] | None:
        loading, lack = blank_loading(model, weights)
        if lack:
            self._notes[lack] = None
        return loading

    def _steps_done(self) -> int:
        return max(self._steps.values(), default=0)

    def _end(self) -> NoReturn:
        _job.finish()
        self._stop()

    def _stop(self) -> NoReturn:
        """Not by an exception, which the script's handlers could swallow, or answer with a save."""
        core.wait()
        self._write_record()
        _job.finish()
        _replica.flush_output()
        os._exit(0)

    def _give_up(self, number: int, _frame: object) -> NoReturn:
        """The launcher stops a replica for another's failure, and still wants its record."""
        self._write_record()
        os._exit(128 + number)

    def _write_record(self) -> None:
        recorded, steps = core.rehearsal(), self._steps_done()
        self._recompilations.note(steps + 1, recorded.pop("recompilations"))
        record = Record(
            **recorded,
            recompilations=self._recompilations.lasting(steps),
            fallbacks=core.fallback_lines(),
            steps=steps,
            stopped_at=self._stopped_at,
            withheld=list(self.files.withheld),
            notes=list(self._notes),
        )
        # This replica may be killed at any moment.
        path = self.record_path(_job.ordinal())
        path.with_suffix(".part").write_bytes(pickle.dumps(record))
        path.with_suffix(".part").rename(path)

    def _watch_steps(self) -> None:
        def after_step(optimizer: Optimizer, *_: Any) -> None:
            self.files.begin_training()
            if _step.is_outermost(optimizer):
                self.count_step([optimizer])

        def note_optimizer() -> None:
            self._has_optimizer = True

        register_optimizer_step_post_hook(after_step)
        _call_before(Optimizer, "add_param_group", note_optimizer)
        _call_before(torch.autograd, "backward", self._before_backward)

    def _before_backward(self) -> None:
        """Without an optimizer, a step is a backward pass that has since been launched."""
        if self._has_optimizer or torch._C._current_graph_task_id() >= 0:
            return
        before, self._launches_at_backward = self._launches_at_backward, _launches()
        self.files.begin_training()
        if before is not None and _launches() > before:
            self.count_step([None])


def _launches() -> int:
    return int(core.metrics()["executions"])


def _call_before(owner: Any, name: str, action: Callable[[], None]) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def act_and_call(*args: Any, **kwargs: Any) -> Any:
        action()
        return function(*args, **kwargs)

    setattr(owner, name, act_and_call)

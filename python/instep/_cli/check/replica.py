"""What a replica of a check runs: the script, up to its last step."""

import argparse
import collections
import itertools
import os
import pickle
import signal
import tempfile
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from instep._base.native import core
from instep._base.user_code import users_line
from instep._checkpoint.tensor_file import PathLike
from instep._cli.check.files import Files
from instep._cli.check.findings import Record
from instep._cli.check.machines import Slice
from instep._cli.check.recompilations import Recompilations
from instep._cli.check.weights import blank_loading
from instep._launch import replica
from instep._patches import patch, table
from instep._patches.torch_xla_path import offer_torch_xla
from instep._runtime import job, rehearsal
from instep._runtime.platforms import find_plugin


class Player:
    """A `rehearsal.Director`. The launcher makes it, and each fork goes on with its own copy."""

    def __init__(
        self, options: argparse.Namespace, target: Slice, scratch: Path, shard: str | None
    ) -> None:
        self.files = Files(scratch)
        self._options = options
        self._slice = target
        self._scratch = scratch
        self._imposed_shard = shard
        self._cast: list[int] = []
        # It is written if the script needs more replicas to be played.
        self.wider_cast_path = scratch / "cast"
        self._shardings: list[str | None] = []
        self._weights = 0
        self._notes: dict[str, None] = {}
        # By the id of the optimizer, or that of None in a script that has none.
        self._steps: collections.Counter[int] = collections.Counter()
        self._recompilations = Recompilations()
        self._has_optimizer = False
        self._meetings = itertools.count()
        self._stopped_at: str | None = None
        self._launches_at_backward: int | None = None

    def record_path(self, ordinal: int) -> Path:
        return self._scratch / f"record-{ordinal}"

    def prepare(self, cast: list[int]) -> None:
        """Before the replica joins."""
        self._cast = cast
        signal.signal(signal.SIGTERM, self._give_up)
        if self._imposed_shard:
            for stream in 1, 2:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        elif self._options.json:
            os.dup2(2, 1)
        # A script that is cut short removes none of its temporary files.
        os.environ["TMPDIR"] = tempfile.tempdir = str(self._scratch)
        os.environ["INSTEP_CACHE"] = ""
        target = self._slice
        core.rehearse(target.devices, cast, find_plugin("cpu"), target.platform, target.capability)
        rehearsal.director = self
        patch.apply(table.IN_A_CHECK)

    def play(self) -> None:
        offer_torch_xla()
        self.files.install()
        try:
            replica.run_script(self._options.script, self._options.args)
            self._end()
        except BaseException:
            self._write_record()
            raise

    def become_replica(self, work: Callable[[], Any], count: int | None) -> NoReturn:
        if count not in (None, size := job.world_size()):
            raise ValueError(
                f"The script starts {count} replicas, and {self._slice.name} has {size} "
                f"devices. Start {size}, or check another slice."
            )
        work()
        self._end()

    def become_only_host(self) -> int:
        if job.ordinal() != 0:
            job.leave()
            replica.flush_output()
            os._exit(0)
        core.rehearse_spmd(self._slice.devices)
        job.go_on_alone()
        return self._slice.devices

    def new_store(self) -> dist.Store:
        file = dist.FileStore(str(self._scratch / "store"), -1)
        return dist.PrefixStore(str(next(self._meetings)), file)

    def note_optimizer(self) -> None:
        self._has_optimizer = True

    def note_backward(self) -> None:
        """Without an optimizer, a step is a backward pass that has since been launched."""
        if self._has_optimizer or torch._C._current_graph_task_id() >= 0:
            return
        before, self._launches_at_backward = self._launches_at_backward, _launches()
        self.files.begin_training()
        if before is not None and _launches() > before:
            self.note_step(None, ends_step=True)

    def note_step(self, optimizer: object, ends_step: bool) -> None:
        self.files.begin_training()
        if not ends_step:
            return
        if not self._steps[id(optimizer)] and optimizer is not None:
            weakref.finalize(optimizer, self._retire, id(optimizer))
        self._steps[id(optimizer)] += 1
        self._recompilations.note(self._steps_done(), core.rehearsal()["recompilations"])
        if self._steps_done() >= self._options.steps:
            self._stopped_at = users_line()
            self._stop()

    def could_hold(self, parameters: Iterable[Tensor]) -> bool:
        return sum(parameter.nbytes for parameter in parameters) <= self._slice.device_bytes

    def sharding_for(self, model: nn.Module, shard: str | None) -> str | None:
        self._weights += sum(parameter.numel() for parameter in model.parameters())
        self._shardings.append(shard)
        return self._imposed_shard or shard

    def play_whole(self, groups: list[list[int]]) -> None:
        needed = sorted(x for group in groups if set(group) & set(self._cast) for x in group)
        if needed != self._cast:
            if job.ordinal() == 0:
                self.wider_cast_path.write_bytes(pickle.dumps(needed))
            self._end()

    def withhold(self, name: str) -> None:
        self.files.withheld[name] = None

    def for_writing(self, path: Any) -> Any:
        return self.files.for_writing(path)

    def for_reading(self, path: Any) -> Any:
        return self.files.for_reading(path)

    def loading_of(self, model: nn.Module, weights: PathLike | None) -> Callable[[], None] | None:
        loading, lack = blank_loading(model, weights)
        if lack:
            self._notes[lack] = None
        return loading

    def _retire(self, key: int) -> None:
        """A later optimizer may get the id of one that is gone."""
        self._steps[id(None)] = max(self._steps[id(None)], self._steps.pop(key))

    def _steps_done(self) -> int:
        return max(self._steps.values(), default=0)

    def _end(self) -> NoReturn:
        job.finish()
        self._stop()

    def _stop(self) -> NoReturn:
        """Not by an exception, which the script's handlers could swallow, or answer with a save."""
        core.wait()
        self._write_record()
        job.finish()
        replica.flush_output()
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
            shardings=self._shardings,
            weights=self._weights,
        )
        # This replica may be killed at any moment.
        path = self.record_path(job.ordinal())
        path.with_suffix(".part").write_bytes(pickle.dumps(record))
        path.with_suffix(".part").rename(path)


def _launches() -> int:
    return int(core.metrics()["executions"])

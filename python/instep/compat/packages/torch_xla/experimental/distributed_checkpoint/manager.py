"""Saves by step, in the background or not, and keeps the latest."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from instep._checkpoint.background import Writing
from instep._checkpoint.tensor_file import Location, PathLike
from instep._runtime import job, rehearsal
from instep._runtime.preemption import preempted
from instep._runtime.process_group import ensure_default_group

from ._folders import Folders
from ._staging import snapshot
from .planners import SPMDLoadPlanner, SPMDSavePlanner

T = TypeVar("T")


class CheckpointManager:
    """Every host makes one, and makes the same calls of it."""

    def __init__(
        self,
        path: PathLike,
        save_interval: int,
        max_to_keep: int | None = 0,
        max_pending_async: int = 1,
        num_of_threads: int = 1,
        process_group: dist.ProcessGroup | None = None,
        chkpt_on_preemption: bool = True,
    ) -> None:
        """A `max_to_keep` of 0 keeps every step."""
        _check_at_least(1, save_interval=save_interval, max_pending_async=max_pending_async)
        _check_at_least(1, num_of_threads=num_of_threads)
        _check_at_least(0, max_to_keep=max_to_keep or 0)
        self._folders = Folders(Location.of(path))
        self._folders.root.check_bucket()
        self._url = str(path).rstrip("/") if "://" in str(path) else self._folders.root.path
        self.base_path = f"{self._url}/"
        self.save_interval, self.max_to_keep = save_interval, max_to_keep
        self.num_of_threads, self.chkpt_on_preemption = num_of_threads, chkpt_on_preemption
        self.pg = _group_for_a_thread(process_group)
        self._most_pending = max_pending_async
        self._pending: list[Writing] = []
        self._last_asked: int | None = None
        self._preempted_at: int | None = None
        if chkpt_on_preemption:
            preempted()  # From here on, a SIGTERM waits for a save.

    def all_steps(self) -> list[int]:
        """Those whose saves are complete."""
        return sorted(self._folders.complete())

    def should_save(self, step: int) -> bool:
        is_preempted = self.chkpt_on_preemption and self.reached_preemption(step)
        return is_preempted or step % self.save_interval == 0

    def reached_preemption(self, step: int) -> bool:
        """True of one step, the same on all hosts, after any has had a SIGTERM."""
        if not self.chkpt_on_preemption:
            raise ValueError("reached_preemption needs a manager with chkpt_on_preemption=True.")
        # A step has one answer, or a script could stop at one that it was not told to save.
        if self._preempted_at is None and step != self._last_asked and preempted():
            self._preempted_at = step
        self._last_asked = step
        return step == self._preempted_at

    def save(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        """Returns whether it saved, which it does if `should_save` or `force`."""
        if is_due := self.should_save(step) or force:
            self._start(step, state_dict)
            self.join()
        return is_due

    def save_async(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        """As `save`, but returns once the state is copied. A later call raises if that failed."""
        if is_due := self.should_save(step) or force:
            overdue = self._pending[: max(len(self._pending) + 1 - self._most_pending, 0)]
            for writing in overdue:
                writing.thread.join()
            self._start(step, state_dict)
            self._conclude(overdue)  # Only now, so that their failure does not cost this step too.
        return is_due

    def join(self) -> None:
        """Waits for the saves in the background, and raises if one failed."""
        self._conclude(self._pending.copy())

    def restore(self, step: int, state_dict: dict[str, Any]) -> None:
        """Loads tensors in place, in any sharding. Then call `load_state_dict` for the rest."""
        self.join()
        names = self._on_first(lambda: {k: v.name for k, v in self._folders.complete().items()})
        if step not in names:
            raise FileNotFoundError(
                f"CheckpointManager: {self._url} has no complete save of step {step}. Choose among "
                f"{sorted(names)}."
            )
        dcp.load(
            state_dict,
            storage_reader=FsspecReader(f"{self._url}/{names[step]}"),
            planner=SPMDLoadPlanner(),
            process_group=self.pg,
            no_dist=self.pg is None,
        )

    def _start(self, step: int, state: dict[str, Any]) -> None:
        if rehearsal.director:
            rehearsal.director.withhold(self._url)
            return
        job.sync()
        before = [writing.thread for writing in self._pending]
        save = functools.partial(self._save, int(step), snapshot(state))

        def write(_: threading.Event) -> None:
            for thread in before:
                thread.join()
            save()

        self._pending.append(Writing(self._url, write))

    def _conclude(self, writings: list[Writing]) -> None:
        for writing in writings:
            writing.thread.join()
        for writing in writings:
            self._pending.remove(writing)
            writing.wait()

    def _save(self, step: int, state: dict[str, Any]) -> None:
        name = self._on_first(lambda: self._folders.begin(step))
        # Only PyTorch's own writer can make a file outlast a power cut.
        is_local = self._folders.root.is_local
        writer = (dcp.FileSystemWriter if is_local else FsspecWriter)(
            (self._folders.root / name).path if is_local else f"{self._url}/{name}",
            sync_files=is_local,
            thread_count=self.num_of_threads,
            per_thread_copy_ahead=0,
        )
        try:
            dcp.save(
                state,
                storage_writer=writer,
                planner=SPMDSavePlanner(),
                process_group=self.pg,
                no_dist=self.pg is None,
            )
        except dcp.CheckpointException as error:  # Which is no Exception.
            self._on_first(lambda: self._folders.give_up(name))
            raise next(iter(error.failures.values()))[0] from error
        self._on_first(lambda: self._folders.commit(step, name, self.max_to_keep or 0))

    def _on_first(self, step: Callable[[], T]) -> T:
        """The first host's result or error, on all."""
        if self.pg is None:
            return step()
        outcome: list[Any] = [None, None]
        if dist.get_rank(self.pg) == 0:
            try:
                outcome[0] = step()
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, group=self.pg, group_src=0)
        result: T = outcome[0]
        if outcome[1] is not None:
            raise outcome[1]
        return result


def _check_at_least(least: int, **values: int) -> None:
    for name, value in values.items():
        if value < least:
            raise ValueError(f"CheckpointManager: {name} must be {least} or more, not {value}.")


def _group_for_a_thread(given: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """One that nothing else uses, since saves go on beside training. None for a host on its own."""
    job.ensure_joined()
    if job.world_size() > 1:
        ensure_default_group()
    if not dist.is_initialized() or dist.get_world_size(given) == 1:
        warnings.filterwarnings("ignore", "torch.distributed is disabled.*in a single process")
        return None
    ranks = dist.get_process_group_ranks(given) if given else None
    group: dist.ProcessGroup = dist.new_group(
        ranks, backend="gloo", use_local_synchronization=given is not None
    )
    return group

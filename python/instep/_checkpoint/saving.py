"""`instep.save`."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from instep._base.native import core
from instep._checkpoint import folder, objects, single_file
from instep._checkpoint.background import Writing, finish
from instep._checkpoint.claims import claim
from instep._checkpoint.part import Chunk, write_part
from instep._checkpoint.runs import Run
from instep._checkpoint.snapshot import Snapshot
from instep._checkpoint.tensor_file import Location, PathLike
from instep._checkpoint.together import meet, on_all, on_first
from instep._runtime import job, rehearsal
from instep._runtime.collectives import gather_objects
from instep._sharding.whole import gather


def save(
    path: PathLike,
    *,
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    keep: int | None = 1,
    wait: bool = True,
    writers: Literal["all", "first", "each"] = "all",
    **extra: Any,
) -> Writing:
    """Saves the model, the optimizer, the random state and `extra`, at a path or an fsspec URL.

    An extra with `state_dict`, such as a scheduler or a loader, is saved by its state. Others are
    plain data and tensors. What differs between replicas is kept for each, but parameters that
    differ and copies of shards are refused. A save that fails or is killed leaves the last one as
    it was, and no save removes another run's.

    With `writers="all"`, every replica calls it and writes its share into the folder `path`, where
    this run's last `keep` saves stay. With "first", every replica calls it and the first writes one
    file of whole tensors. With "each", a replica writes one file of what it holds, on its own.

    With `wait=False` it returns once the state is copied. The result's `wait()`, or the next save
    or load, raises if the writing failed.
    """
    if writers not in ("all", "first", "each"):
        raise ValueError(f'save: writers must be "all", "first" or "each", not {writers!r}.')
    if keep is not None and (type(keep) is not int or keep < 1):
        raise ValueError(f"save: keep must be a positive integer, or None for all, not {keep!r}.")
    if keep != 1 and writers != "all":
        raise ValueError(f"save: writers={writers!r} replaces one file, so it takes no keep.")
    location, state = Location.of(path), Snapshot(objects.named(model, optimizer, extra))
    job.ensure_joined()
    job.sync()
    if writers != "each":
        meet("instep.save")
    if rehearsal.director:
        rehearsal.director.withhold(str(path))
        writing = Writing(str(location), lambda _: None)
    elif writers == "each":
        finish(collective=False, path=str(location))
        with _refusing(location):
            state.collect()
        writing = _save_alone(location, state)
    else:
        finish(collective=True, path=str(location))
        with _refusing(location):
            state.compare()
        if writers == "first":
            writing = _save_gathered(location, state)
        else:
            writing = _save_shares(location, state, keep)
    if wait:
        writing.wait()
    return writing


@contextlib.contextmanager
def _refusing(target: Location) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot save {target}, and nothing was written. {error}") from error


def _save_shares(root: Location, state: Snapshot, keep: int | None) -> Writing:
    ordinal, count, timeout = job.ordinal(), job.world_size(), core.timeout()
    run = Run.at(root, state.given)

    def begin() -> tuple[str, str]:
        folder.check_root(root)
        claim(root, is_folder=True, writer="all")
        return folder.begin(root, count, run)

    target = folder.Save(root, *on_first(begin), count, run)
    record = {"id": target.id, "ordinal": ordinal, "parts": count}
    record |= {"items": state.items, "replica": state.replica}
    chunks: list[Chunk] = []

    def copy() -> None:
        target.check_shared(timeout)
        for name, pieces in state.share.items():
            chunks.extend(state.copy(name, pieces))

    def write(is_awaited: threading.Event) -> None:
        try:
            write_part(target.part(ordinal), chunks, record)
        except Exception:
            target.give_up()
            raise
        finally:
            chunks.clear()
        # This thread may not use collectives, so the folder tells it when the others are done.
        deadline = time.monotonic() + timeout
        while ordinal == 0 and not is_awaited.wait(0.2) and target.is_pending():
            if target.is_written():
                target.commit(keep)
            elif time.monotonic() > deadline:
                raise TimeoutError(f"save: some replica never wrote its part of {target.folder}.")

    def or_discard(step: Callable[[], None]) -> None:
        try:
            on_all(step)
        except (OSError, ValueError):
            on_first(target.discard)
            raise

    def conclude(raise_error: Callable[[], None]) -> None:
        or_discard(raise_error)
        on_first(lambda: target.commit(keep))

    or_discard(copy)
    return Writing(str(root), write, conclude)


def _save_gathered(file: Location, state: Snapshot) -> Writing:
    is_first, run = job.ordinal() == 0, Run.at(file, state.given)
    on_first(lambda: single_file.check_is_no_folder(file))
    chunks, own = [], []
    for name, held in state.tensors.items():
        if not held.is_alike:
            own += state.copy(name, state.share[name]) if name in state.share else []
        elif is_first or held.layout.split_over:
            whole = gather(held.values(), held.layout)
            chunks += [Chunk(name, (0,) * whole.dim(), whole, is_whole=True)] * is_first
    everyones = gather_objects(None if is_first else (state.items, state.replica, own))
    others = [other for other in everyones if other and is_first]
    chunks += own + [chunk for _, _, theirs in others for chunk in theirs]
    record = {"items": state.items, "other_items": [items for items, _, _ in others]}
    record |= {"replica": state.replica, "other_replicas": [each for _, each, _ in others]}

    def write(_: threading.Event) -> None:
        if is_first:
            claim(file, is_folder=False, writer="first")
            single_file.write(file, chunks, record, run)

    return Writing(str(file), write, on_all)


def _save_alone(file: Location, state: Snapshot) -> Writing:
    single_file.check_is_no_folder(file)
    ordinal, run = job.ordinal(), Run.at(file, state.given)
    record = {"items": state.items, "replica": state.replica}
    held = state.tensors.items()
    chunks = [chunk for name, each in held for chunk in state.copy(name, list(each.layout.pieces))]

    def write(_: threading.Event) -> None:
        claim(file, is_folder=False, writer=ordinal)
        single_file.write(file, chunks, record, run)

    return Writing(str(file), write)

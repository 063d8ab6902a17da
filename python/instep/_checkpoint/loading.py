"""`instep.load`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from instep._checkpoint import folder, frozen_base, objects, replica, streams
from instep._checkpoint.background import finish
from instep._checkpoint.encoding import Stored, decode
from instep._checkpoint.part import Assembler, Part
from instep._checkpoint.runs import Run, go_on_from
from instep._checkpoint.tensor_file import Location, PathLike
from instep._checkpoint.together import meet, on_all, on_first
from instep._data.loader import Loader
from instep._runtime import job
from instep._runtime.collectives import barrier, gather_objects
from instep._sharding.divided_optimizer import DividedOptimizer
from instep._sharding.dtensor import from_dtensor, of_same_kind
from instep._sharding.host_share import HostShare
from instep._sharding.layout import all_of, layout_or_whole, local_shape


def load(
    path: PathLike,
    *,
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    alone: bool = False,
    as_replica: int | None = None,
    **stateful: Any,
) -> dict[str, Any]:
    """Restores the given objects and the random state, in any layout. Returns the plain extras.

    Pass each object under the name that it was saved by. Every replica must call it, unless `alone`
    is true. It raises FileNotFoundError if nothing was saved, and ValueError, before anything
    changes, if the checkpoint is damaged or does not fit.

    In the saved layout, each replica gets what it had. In another, what differed between replicas
    raises ValueError, unless `as_replica` says whose to take. A plain value raises when it is read.
    """
    if as_replica is not None and (type(as_replica) is not int or as_replica < 0):
        raise ValueError(f"load: as_replica must be a saved replica's number, not {as_replica!r}.")
    location, given = Location.of(path), objects.named(model, optimizer, stateful)
    for name, value in given.items():
        if not objects.is_stateful(value):
            raise TypeError(f"load: {name} has no load_state_dict. Plain values are in the result.")
    job.ensure_joined()
    loading = _Loading(given, as_replica)
    if alone:
        finish(collective=False, path=str(location))
        if location.is_file():
            loading.read_file(location)
        else:
            loading.read_folder(_within(location, folder.newest(location)), verified=slice(None))
        return loading.apply(differ_now=set())

    meet("instep.load")
    finish(collective=True, path=str(location))
    if _all_have_a_file(location):
        on_all(lambda: loading.read_file(location))
    else:
        source = _within(location, on_first(lambda: folder.newest(location)))
        own = slice(job.ordinal(), None, job.world_size())
        on_all(lambda: loading.read_folder(source, verified=own))
    present = gather_objects(streams.digests(streams.get()))
    extra = loading.apply({k for k in present[0] if len({each[k] for each in present}) > 1})
    barrier()  # Threads share the host's generators, so none may draw before they are restored.
    return extra


def _within(root: Location, name: str) -> Location:
    return root / name if name else root


def _all_have_a_file(location: Location) -> bool:
    """False if none has. Replicas may have different paths, or different disks."""
    paths, are_files = zip(*on_all(lambda: (str(location), location.is_file())), strict=True)
    if any(are_files) and not all(are_files):
        # Not FileNotFoundError, which scripts take to mean that they should start afresh.
        lacks, has = are_files.index(False), are_files.index(True)
        raise ValueError(
            f"Cannot load {paths[lacks]}, and nothing was changed. Replica {lacks} has no such "
            f"file, though replica {has} has {paths[has]}. Put it where that replica can read it."
        )
    return all(are_files)


@contextlib.contextmanager
def _refusing(source: Location) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot load {source}, and nothing was changed. {error}") from error


class _Loading:
    """Reads and checks all that a replica needs, and only then changes anything."""

    def __init__(self, given: dict[str, Any], as_replica: int | None) -> None:
        self._given = given
        self._as_replica = as_replica
        self._extra: dict[str, Any] = {}
        self._restores: dict[str, Callable[[], Any]] = {}

    def read_file(self, file: Location) -> None:
        with _refusing(file):
            part = Part(file)
            self._read([part], verified=slice(None))
            self._go_on = functools.partial(go_on_from, file, self._given, Run.of(part.record))

    def read_folder(self, source: Location, verified: slice) -> None:
        if not source.is_folder():
            raise OSError(f"load: the first replica's {source} cannot be seen from here.")
        with _refusing(source):
            parts, run = folder.open_parts(source)
            self._read(parts, verified)
            self._go_on = functools.partial(folder.go_on_from_save, source, self._given, run)

    def _read(self, parts: list[Part], verified: slice) -> None:
        if parts[0].record.get("parts", 1) != len(parts):
            raise ValueError("It is one part of a checkpoint. Pass the folder.")
        self._assembler = Assembler(parts)
        self._saved = saved = replica.Saved(parts, self._given, self._as_replica)
        kinds = saved.kinds()
        for name, target in self._given.items():
            if kinds.get(name) != objects.kind_of(target):
                held = ", ".join(f"{key} ({kind})" for key, kind in kinds.items())
                raise ValueError(f"It has no {objects.kind_of(target)} named {name}, only: {held}.")
            self._restores[name] = self._prepare(name, target, saved.state_of(name))
        for name in (name for name, kind in kinds.items() if kind == "value"):
            try:
                self._extra[name] = decode(saved.state_of(name), self._as_saved)
            except replica.NotOwnError as error:
                self._extra[name] = error.with_traceback(None)
        for part in parts[verified]:
            part.verify()

    def apply(self, differ_now: set[str]) -> dict[str, Any]:
        # Only a user's own object can still refuse, so those go first and the weights last.
        for kind in "object", "optimizer", "module":
            for name, target in self._given.items():
                if objects.kind_of(target) == kind:
                    self._restores.pop(name)()
        streams.restore(self._saved.random(differ_now))
        job.sync()
        self._go_on()
        if any(isinstance(value, replica.NotOwnError) for value in self._extra.values()):
            return cast(dict[str, Any], replica.Extras(self._extra))
        return self._extra

    def _prepare(self, name: str, target: Any, tree: Any) -> Callable[[], Any]:
        if isinstance(target, nn.Module):
            state = self._read_module(name, target, tree)
            return functools.partial(target.load_state_dict, state, strict=False)
        if isinstance(target, Optimizer):
            state = self._read_optimizer(name, target, tree)
            if isinstance(target, DividedOptimizer):
                return functools.partial(target.load_shares_state_dict, state)
        elif isinstance(target, Loader) != (name in self._saved.loaders()):
            raise ValueError(f"{name} must be what instep.loader returned both times, or neither.")
        elif isinstance(target, Loader):
            state = self._saved.loaders()[name]
            target.check_state(state)
        else:
            state = decode(tree, self._as_saved)
        return functools.partial(target.load_state_dict, state)

    def _read_module(self, name: str, module: nn.Module, tree: Any) -> dict[str, Any]:
        saved = decode(tree)
        objects.check_module(name, module, saved)
        frozen_base.check_same(name, module, self._saved.frozen(name))
        own = module.state_dict(keep_vars=True)
        read: dict[int, Tensor] = {}  # A tied weight is read once.
        state = {}
        for key, value in tree["dict"]:
            if isinstance(saved[key], Stored) and isinstance(own[key], Tensor):
                if id(own[key]) not in read:
                    read[id(own[key])] = self._shard(saved[key], own[key])
                state[key] = read[id(own[key])]
            else:
                state[key] = decode(value, self._as_saved)
        return state

    def _read_optimizer(self, name: str, optimizer: Optimizer, tree: Any) -> dict[str, Any]:
        objects.check_undivided(name, optimizer, decode(tree))
        saved = objects.upgraded(optimizer, decode(tree))
        names = objects.parameter_names(self._given)
        matched = objects.fit_optimizer(name, optimizer, saved, names)
        likes = {index: objects.stepped(optimizer, each) for index, each in matched.items()}
        owners = {
            value.name: objects.model_for_state(optimizer, likes[index], key)
            for index, entries in saved["state"].items()
            for key, value in entries.items()
            if isinstance(value, Stored)
            and value.shape == layout_or_whole(likes[index]).whole_shape
        }

        def fetch(stored: Stored) -> Tensor:
            if stored.name in owners and stored.shape:
                return self._shard(stored, owners[stored.name])
            return self._as_saved(stored)

        state = objects.upgraded(optimizer, decode(tree, fetch))
        return objects.for_optimizer(optimizer, state, matched)

    def _shard(self, stored: Stored, like: Tensor) -> Tensor:
        if share := HostShare.by_mark(like):
            return share.upload(self._assembler.read(stored, share.layout, share.local_shape))
        shard = from_dtensor(like)
        local = self._assembler.read(stored, layout_or_whole(shard), local_shape(shard))
        return of_same_kind(local, like)

    def _as_saved(self, stored: Stored) -> Tensor:
        whole = self._assembler.read(stored, all_of(stored.shape), stored.shape)
        return whole.to(job.device()) if stored.on_device else whole

"""`instep.load`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from instep import _job
from instep._checkpoint import folder, objects, replica
from instep._checkpoint.background import finish
from instep._checkpoint.encoding import Stored, decode
from instep._checkpoint.part import Assembler, Part
from instep._checkpoint.together import meet, on_all, on_first
from instep._collectives import barrier
from instep._loader import Loader
from instep._pieces import all_of, layout_or_whole
from instep._tensor_file import Location, PathLike


def load(
    path: PathLike,
    *,
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    alone: bool = False,
    **stateful: Any,
) -> dict[str, Any]:
    """Restores the given objects and the random state, in any layout. Returns the plain extras.

    Pass each object under the name that it was saved by. Every replica must call it, unless `alone`
    is true. It raises FileNotFoundError if nothing was saved, and ValueError, before anything
    changes, if the checkpoint is damaged or does not fit.
    """
    location, given = Location.of(path), objects.named(model, optimizer, stateful)
    for name, value in given.items():
        if not objects.is_stateful(value):
            raise TypeError(f"load: {name} has no load_state_dict. Plain values are in the result.")
    _job.ensure_joined()
    loading = _Loading(given)
    if alone:
        finish(collective=False, path=str(location))
        if location.is_file():
            loading.read_file(location)
        else:
            loading.read_folder(location / folder.newest(location), verified=slice(None))
        return loading.apply()

    meet("instep.load")
    finish(collective=True, path=str(location))
    if _all_have_a_file(location):
        on_all(lambda: loading.read_file(location))
    else:
        source = location / on_first(lambda: folder.newest(location))
        own = slice(_job.ordinal(), None, _job.world_size())
        on_all(lambda: loading.read_folder(source, verified=own))
    extra = loading.apply()
    barrier()  # Threads share the host's generators, so none may draw before they are restored.
    return extra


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

    def __init__(self, given: dict[str, Any]) -> None:
        self._given = given
        self._extra: dict[str, Any] = {}
        self._restores: dict[str, Callable[[], Any]] = {}

    def read_file(self, file: Location) -> None:
        with _refusing(file):
            self._read([Part(file)], verified=slice(None))

    def read_folder(self, source: Location, verified: slice) -> None:
        if not source.is_folder():
            raise OSError(f"load: the first replica's {source} cannot be seen from here.")
        with _refusing(source):
            self._read(folder.open_parts(source), verified)

    def _read(self, parts: list[Part], verified: slice) -> None:
        if parts[0].record.get("parts", 1) != len(parts):
            raise ValueError("It is one part of a checkpoint. Pass the folder.")
        items = parts[0].record["items"]
        self._assembler = Assembler(parts)
        self._replica = replica.choose(parts, self._given)
        for name, target in self._given.items():
            if items.get(name, {}).get("kind") != objects.kind_of(target):
                held = ", ".join(f"{key} ({item['kind']})" for key, item in items.items())
                raise ValueError(f"It has no {objects.kind_of(target)} named {name}, only: {held}.")
            self._restores[name] = self._prepare(name, target, items[name]["state"])
        for name, item in items.items():
            if item["kind"] == "value":
                self._extra[name] = decode(item["state"], self._as_saved)
        for part in parts[verified]:
            part.verify()

    def apply(self) -> dict[str, Any]:
        # Only a user's own object can still refuse, so those go first and the weights last.
        for kind in "object", "optimizer", "module":
            for name, target in self._given.items():
                if objects.kind_of(target) == kind:
                    self._restores.pop(name)()
        replica.restore_random(self._replica)
        _job.sync()
        return self._extra

    def _prepare(self, name: str, target: Any, tree: Any) -> Callable[[], Any]:
        if isinstance(target, nn.Module):
            state = self._read_module(name, target, tree)
            return functools.partial(target.load_state_dict, state, strict=False)
        if isinstance(target, Optimizer):
            state = self._read_optimizer(name, target, tree)
        elif isinstance(target, Loader) != (name in self._replica["loaders"]):
            raise ValueError(f"{name} must be what instep.loader returned both times, or neither.")
        elif isinstance(target, Loader):
            state = self._replica["loaders"][name]
            target.check_state(state)
        else:
            state = decode(tree, self._as_saved)
        return functools.partial(target.load_state_dict, state)

    def _read_module(self, name: str, module: nn.Module, tree: Any) -> dict[str, Any]:
        saved = decode(tree)
        objects.check_module(name, module, saved)
        own = module.state_dict(keep_vars=True)
        read = functools.cache(self._shard)  # A tied weight is read once.
        state = {}
        for key, value in tree["dict"]:
            if isinstance(saved[key], Stored) and isinstance(own[key], Tensor):
                state[key] = read(saved[key], own[key])
            else:
                state[key] = decode(value, self._as_saved)
        return state

    def _read_optimizer(self, name: str, optimizer: Optimizer, tree: Any) -> dict[str, Any]:
        saved = decode(tree)
        names = objects.parameter_names(self._given)
        matched = objects.fit_optimizer(name, optimizer, saved, names)
        owners = {
            value.name: matched[index]
            for index, entries in saved["state"].items()
            for value in entries.values()
            if isinstance(value, Stored) and value.shape == saved["parameters"][index]["shape"]
        }

        def fetch(stored: Stored) -> Tensor:
            if stored.name in owners and stored.shape:
                return self._shard(stored, owners[stored.name])
            return self._as_saved(stored)

        return objects.for_optimizer(optimizer, decode(tree, fetch), matched)

    def _shard(self, stored: Stored, like: Tensor) -> Tensor:
        return self._assembler.read(stored, layout_or_whole(like), like.shape)

    def _as_saved(self, stored: Stored) -> Tensor:
        whole = self._assembler.read(stored, all_of(stored.shape), stored.shape)
        return whole.to(_job.device()) if stored.on_device else whole

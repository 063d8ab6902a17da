"""`instep.save`."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from instep import _job, _rehearsal
from instep._checkpoint import folder, objects, replica
from instep._checkpoint.background import Writing, finish
from instep._checkpoint.encoding import Encoder, Held
from instep._checkpoint.gathering import chunks_of, gather
from instep._checkpoint.part import Chunk, checksum_of, write_part
from instep._checkpoint.together import meet, on_all, on_first
from instep._collectives import gather_objects
from instep._layout import Piece, layout_of
from instep._loader import Loader
from instep._native import core
from instep._tensor_file import Location, PathLike

# What a replica could write of each tensor: its whole shape, its bytes an element, and its pieces.
_Offer = dict[str, tuple[tuple[int, ...], int, tuple[Piece, ...]]]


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
    plain data and tensors, and the first replica's are kept, so copies of shards are refused. A
    save that fails or is killed leaves the last one as it was.

    With `writers="all"`, every replica calls it and writes its share into the folder `path`, where
    the last `keep` saves stay. With "first", every replica calls it and the first writes one file
    of whole tensors. With "each", a replica writes one file of what it holds, on its own.

    With `wait=False` it returns once the state is copied. The result's `wait()`, or the next save
    or load, raises if the writing failed.
    """
    if writers not in ("all", "first", "each"):
        raise ValueError(f'save: writers must be "all", "first" or "each", not {writers!r}.')
    if keep is not None and (type(keep) is not int or keep < 1):
        raise ValueError(f"save: keep must be a positive integer, or None for all, not {keep!r}.")
    if keep != 1 and writers != "all":
        raise ValueError(f"save: writers={writers!r} replaces one file, so it takes no keep.")
    location, state = Location.of(path), _State(objects.named(model, optimizer, extra))
    _job.ensure_joined()
    _job.sync()
    if writers != "each":
        meet("instep.save")
    if _rehearsal.director:
        _rehearsal.director.withhold(str(path))
        writing = Writing(str(location), lambda _: None)
    elif writers == "each":
        finish(collective=False, path=str(location))
        writing = _save_alone(location, state)
    else:
        finish(collective=True, path=str(location))
        offers = on_all(state.collect)
        _check_same_tensors(offers)
        if _job.world_size() > 1:
            _check_no_loose_shards(on_all(state.checksums_of_possible_shards))
        if writers == "first":
            writing = _save_gathered(location, state)
        else:
            writing = _save_shares(location, state, _share_of(offers), keep)
    if wait:
        writing.wait()
    return writing


class _State:
    def __init__(self, given: dict[str, Any]) -> None:
        self._given = given
        self.tensors: dict[str, Held] = {}
        self.record: dict[str, Any] = {}
        self._of_models: set[str] = set()

    def collect(self) -> _Offer:
        encoder, names = Encoder(), objects.parameter_names(self._given)
        items = {}
        for name, value in self._given.items():
            kind, earlier = objects.kind_of(value), set(encoder.tensors)
            is_model = kind == "module" and next(value.parameters(), None) is not None
            if isinstance(value, Loader):
                value = None  # Each replica keeps its own.
            elif kind == "module":
                value = objects.module_state(value)
            elif kind == "optimizer":
                value = objects.optimizer_state(value, names)
            elif kind == "object":
                value = value.state_dict()
            # The model's tensors have their plain names, for other readers of safetensors.
            items[name] = {"kind": kind, "state": encoder.encode(value, name * (name != "model"))}
            if is_model:
                self._of_models |= encoder.tensors.keys() - earlier
        self.tensors = encoder.tensors
        self.record = {"items": items, "replica": replica.describe(self._given)}
        return {
            name: (held.layout.whole_shape, held.local.element_size(), held.layout.pieces)
            for name, held in self.tensors.items()
            if held.is_alike
        }

    def checksums_of_possible_shards(self) -> dict[str, int]:
        """A copy of a shard has no layout, so only its shape gives it away."""
        modules = (module for module in self._given.values() if isinstance(module, nn.Module))
        parameters = [parameter for module in modules for parameter in module.parameters()]
        shapes = {parameter.shape for parameter in parameters if layout_of(parameter)}
        checksums = {}
        for name, held in self.tensors.items():
            local = held.local
            if name in self._of_models or held.layout.split_over or not local.dim():
                continue
            # Without a model, there is no telling what shapes its shards have.
            if local.shape in shapes or (not parameters and local.is_floating_point()):
                for chunk in chunks_of(name, held, held.layout.pieces):
                    checksums[name] = checksum_of(chunk.values)
        return checksums


def _check_no_loose_shards(checksums: list[dict[str, int]]) -> None:
    for ordinal, other in enumerate(checksums):
        for name, checksum in checksums[0].items():
            if other.get(name) != checksum:
                raise ValueError(
                    f"save: {name} differs between replicas 0 and {ordinal} and may be a copy of "
                    "a shard, so keeping the first replica's would lose the rest. Pass the module "
                    "or the optimizer itself, or whole tensors such as instep.full_state_dict "
                    'gives, or save each replica\'s own with writers="each".'
                )


def _check_same_tensors(offers: list[_Offer]) -> None:
    first, *others = ({(name, entry[0]) for name, entry in offer.items()} for offer in offers)
    for ordinal, other in enumerate(others, 1):
        if other != first:
            raise ValueError(
                f"save: replicas 0 and {ordinal} differ in {min(first ^ other)[0]}. Pass the same "
                'objects on every replica, or save each replica\'s own with writers="each".'
            )


def _share_of(offers: list[_Offer]) -> dict[str, list[Piece]]:
    """The pieces that this replica writes. Each goes to the least loaded of those that hold it."""
    loads = [0] * len(offers)
    share: dict[str, list[Piece]] = {}
    for name, (_, element_size, _) in offers[0].items():
        holders: dict[tuple[Any, ...], dict[int, Piece]] = {}
        for ordinal, offer in enumerate(offers):
            for piece in offer[name][2]:
                holders.setdefault((piece.start, piece.shape), {})[ordinal] = piece
        for (_, shape), pieces in holders.items():
            writer = min(pieces, key=loads.__getitem__)
            loads[writer] += math.prod(shape) * element_size
            if writer == _job.ordinal():
                share.setdefault(name, []).append(pieces[writer])
    return share


def _save_shares(
    root: Location, state: _State, share: dict[str, list[Piece]], keep: int | None
) -> Writing:
    ordinal, count, timeout = _job.ordinal(), _job.world_size(), core.timeout()
    target = folder.Save(root, *on_first(lambda: folder.begin(root, count)), count)
    record = state.record | {"id": target.id, "ordinal": ordinal, "parts": count}
    if ordinal == 0:
        share |= {n: list(h.layout.pieces) for n, h in state.tensors.items() if not h.is_alike}
    else:
        del record["items"]
    chunks: list[Chunk] = []

    def copy() -> None:
        target.check_shared(timeout)
        for name, pieces in share.items():
            chunks.extend(chunks_of(name, state.tensors[name], pieces))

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


def _save_gathered(file: Location, state: _State) -> Writing:
    is_first = _job.ordinal() == 0
    on_first(lambda: _check_is_no_folder(file))
    record = state.record | {"other_replicas": gather_objects(state.record["replica"])[1:]}
    chunks = []
    for name, held in state.tensors.items():
        if is_first or held.layout.split_over:
            whole = gather(held)
            chunks += [Chunk(name, (0,) * whole.dim(), whole, is_whole=True)] * is_first

    def write(_: threading.Event) -> None:
        if is_first:
            write_part(file, chunks, record)

    return Writing(str(file), write, on_all)


def _save_alone(file: Location, state: _State) -> Writing:
    _check_is_no_folder(file)
    state.collect()
    held = state.tensors.items()
    chunks = [chunk for name, each in held for chunk in chunks_of(name, each, each.layout.pieces)]
    return Writing(str(file), lambda _: write_part(file, chunks, state.record))


def _check_is_no_folder(file: Location) -> None:
    if file.is_folder():
        raise IsADirectoryError(f"save: {file} is a folder. Name the file to write.")

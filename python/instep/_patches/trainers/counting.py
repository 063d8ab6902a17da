"""Has Accelerate count the replicas that get different batches, and not all of the job's.

`PartialState` stays the job's, so that one replica is the main process and each has its own files.
An `Accelerator`'s count, index, loaders and collectives are those of the data group.
"""

import contextlib
import gc
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from instep._base.trees import map_leaves
from instep._parallel.models import Spread, revision, spreads, spreads_of
from instep._runtime import job, spmd
from instep._runtime.collectives import all_gather, all_reduce, gather_objects
from instep._runtime.mesh import Group, everyone

# Marks on Accelerate's objects, and on models.
_GROUPS, _COUNTED, _WAS_PLAIN = "_instep_data_groups", "_instep_counted", "_instep_was_plain"


class _Followed(threading.local):
    """As Accelerate's own state is, it is one for all of a replica's accelerators."""

    group: Group | None = None
    # It lapses in another job, or once a later model is spread, which the script will prepare next.
    membership: tuple[int, int] | None = None
    revision = 0


_followed = _Followed()


def _latest_spread() -> Spread | None:
    return max((x for x in spreads() if not x.is_copy), key=lambda x: x.revision, default=None)


def data_group() -> Group:
    """That of the model which was last parallelized, prepared, or given to a Trainer."""
    if spmd.is_on():  # Every host has the whole batch, and Accelerate takes it for the only one.
        return Group((job.ordinal(),), 0)
    latest = _latest_spread()
    is_current = latest is None or latest.revision < _followed.revision
    if _followed.group and _followed.membership == job.membership() and is_current:
        return _followed.group
    return latest.data if latest else everyone()


def _follow(group: Group) -> None:
    _followed.group, _followed.membership = group, job.membership()
    _followed.revision = revision()


def forget_dropped_models() -> None:
    """Only as an accelerator is made, so that all replicas forget at one place."""
    if has_peers():
        gc.collect()
        if all(each.data != data_group() for each in spreads()):
            _follow(everyone())


def follow_models(accelerator: Any, models: Iterable[Any]) -> None:
    """Every model that an accelerator or a Trainer is given comes here first."""
    modules = [each for each in models if isinstance(each, nn.Module)]
    if not modules and _GROUPS not in vars(accelerator):
        return
    if any(x.pipeline for each in modules for x in spreads_of(each.parameters())):
        raise ValueError(
            "A pipeline trains only through instep.forward_backward, which Accelerate and Trainer "
            'do not call. Write the loop with that, or give those replicas to "data", with '
            'shard="parameters".'
        )
    parallel = (each for each in modules if not vars(each).get(_WAS_PLAIN))
    groups = {x.data for each in parallel for x in spreads_of(each.parameters())}
    groups |= vars(accelerator).get(_GROUPS, set())
    if len(groups) > 1:
        first, second, *_ = (list(each.ordinals) for each in groups)
        raise ValueError(
            f"One model divides its batches among the replicas {first}, and another among "
            f"{second}, so no loader suits both. Parallelize them over the same mesh."
        )
    vars(accelerator)[_GROUPS] = groups
    _follow(group := next(iter(groups), everyone()))
    for user in (accelerator, *accelerator._dataloaders):
        if (counted := vars(user).get(_COUNTED, group)) != group:
            raise ValueError(
                f"This model divides its batches among {group.size} replicas, but the accelerator "
                f"has already counted {counted.size}, for a loader or for num_processes. Call "
                "instep.parallelize before either, and prepare the model first."
            )


def note_count(user: Any) -> None:
    vars(user).setdefault(_COUNTED, data_group())


def take_as_plain(model: nn.Module, group: Group) -> None:
    """For a model that Accelerate itself has just spread, which suits any data group."""
    vars(model)[_WAS_PLAIN] = True
    _follow(group)


@contextlib.contextmanager
def counting_all() -> Iterator[None]:
    before = dict(vars(_followed))
    _follow(everyone())
    try:
        yield
    finally:
        vars(_followed).clear()
        vars(_followed).update(before)


def _shared_states() -> list[dict[str, Any]]:
    """Those that are set up, on this device."""
    from accelerate.state import AcceleratorState, PartialState

    states = PartialState._shared_state, AcceleratorState._shared_state
    return [each for each in states if each.get("distributed_type") == "XLA"]


def has_peers() -> bool:
    """Whether some replicas get the same batch."""
    return bool(_shared_states()) and not spmd.is_on() and data_group().size < job.world_size()


def count(original: Any, accelerator: Any) -> Any:
    if not has_peers():
        return original(accelerator)  # A script may be sizing its mesh.
    note_count(accelerator)
    return data_group().size


def index(original: Any, accelerator: Any) -> Any:
    return data_group().rank if has_peers() else original(accelerator)


def _set_place(group: Group) -> None:
    for state in _shared_states():
        state.update(num_processes=group.size, process_index=group.rank)


def in_data_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    """For functions that ask the shared state, and mean the data."""
    if not has_peers():
        return original(*args, **kwargs)
    _set_place(data_group())
    try:
        return original(*args, **kwargs)
    finally:
        _set_place(everyone())


@contextlib.contextmanager
def split(original: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        yield in_data_group(stack.enter_context, original(*args, **kwargs))


def gather(original: Any, tensor: Any) -> Any:
    if not has_peers():
        return original(tensor)
    group = data_group()
    gathered = map_leaves(tensor, Tensor, lambda x: all_gather(x.detach(), group=group))
    job.sync()
    return gathered


def reduce(original: Any, tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
    if not has_peers():
        return original(tensor, reduction, scale)
    group = data_group()

    def reduce_one(x: Tensor) -> Tensor:
        total = all_reduce(x.detach(), "max" if reduction == "max" else "sum", group)
        total = total if scale == 1 else (total * scale).to(x.dtype)
        return total / group.size if reduction == "mean" else total

    reduced = map_leaves(tensor, Tensor, reduce_one)
    job.sync()
    return reduced


def gather_lists(original: Any, object: Any) -> Any:
    if not _shared_states():
        return original(object)
    return [item for items in gather_objects(object, data_group()) for item in items]

"""`instep.loader`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from instep._base.trees import move
from instep._data.feed import Feed
from instep._runtime import job, spmd
from instep._runtime.mesh import BATCH_AXES, Mesh, group_along

# Every replica calls these at the end of each epoch.
epoch_hooks: list[Callable[[], None]] = []


def loader(
    data_loader: Iterable[Any],
    mesh: Mesh,
    already_split: bool | None = None,
    drop_last: bool = False,
) -> "Loader":
    """Wraps a DataLoader or other batches, so that each replica gets its own, on the device.

    Data and expert replicas get each sample once, in equal numbers of steps, and peers along any
    other axis get the same batch. Every replica calls it.

    It finds out whether the data is split by `mesh["data"].rank`
    already, or raises if it cannot; `already_split` then says. With `drop_last`, the batches at an
    epoch's end that are too few for a step are dropped, and not shared.
    """
    if not isinstance(data_loader, Iterable) or isinstance(data_loader, Loader):
        raise TypeError(f"loader takes a DataLoader, not {type(data_loader).__name__}.")
    if already_split not in (None, True, False):
        raise TypeError(f"already_split must be True, False or None, not {already_split!r:.80}.")
    if spmd.is_on() and group_along(mesh, *BATCH_AXES).size > 1:
        raise ValueError(
            "In SPMD mode every host must have the same batch. Pass Mesh(host=world_size()), or "
            "use torch_xla's loader with ShardingSpec(minibatch=True)."
        )
    return Loader(data_loader, mesh, already_split, drop_last)


class Loader(Feed):
    def __iter__(self) -> Iterator[Any]:
        return _on_device(super().__iter__())


def _on_device(batches: Iterator[Any]) -> Iterator[Any]:
    device = job.device()
    # Steps run in the background, so this loads and uploads a batch while the last one trains.
    for batch in batches:
        yield move(batch, device)
    for hook in epoch_hooks:
        hook()

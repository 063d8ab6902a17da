"""Keeps the samples that fill a Trainer's last batches out of its evaluation's loss.

Accelerate fills them with the first samples again, and drops those from what it gathers. A loss is
already a mean by then. So the last batches are made anew, and their losses are weighted.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from instep._base.trees import map_leaves
from instep._patches.trainers import counting
from instep._patches.trainers.trainer import is_on_device
from instep._runtime.collectives import all_reduce

T = TypeVar("T")


def count_each_sample_once(
    original: Any, trainer: Any, dataloader: Any, *args: Any, **kwargs: Any
) -> Any:
    loader = getattr(dataloader, "dataloader", None)
    with contextlib.ExitStack() as stack:
        if is_on_device(trainer) and loader is not None:
            source = _watch(loader, stack)
            if source is not None and trainer.accelerator.split_batches:
                # It weights each replica's loss by this size.
                _replace(trainer.args, "per_device_eval_batch_size", source.rows, stack)
            if source is not None and trainer.gather_function == trainer.accelerator.gather:
                # Seq2SeqTrainer keeps the repeated samples. The loop sets this anew as it ends.
                trainer.gather_function = trainer.accelerator.gather_for_metrics
            _replace(trainer, "prediction_step", _Step(trainer, loader, source), stack)
        return original(trainer, dataloader, *args, **kwargs)


def _replace(owner: Any, name: str, value: T, until: contextlib.ExitStack) -> T:
    if name in vars(owner):
        until.callback(setattr, owner, name, vars(owner)[name])
    else:
        until.callback(delattr, owner, name)
    setattr(owner, name, value)
    return value


class _Source:
    """Stands for the stream or the batch sampler from which Accelerate deals to the replicas."""

    def __init__(self, source: Any, dealer: Any, indexed: Any = None) -> None:
        self._source, self._indexed = source, indexed
        self.rows = dealer.batch_size // (dealer.num_processes if dealer.split_batches else 1)
        self._round_size = self.rows * dealer.num_processes
        self._round: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        self._round.clear()
        for item in self._source:
            self._round += [item] if self._indexed is None else item
            if len(self._round) >= self._round_size:
                self._round.clear()
            yield item

    def rest(self) -> list[Any]:
        """The samples that came after the last whole round."""
        return [x if self._indexed is None else self._indexed[x] for x in self._round]


def _watch(loader: Any, until: contextlib.ExitStack) -> _Source | None:
    """None if the loader repeats no samples."""
    from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard

    stream, sampler = loader.dataset, loader.batch_sampler
    if isinstance(stream, IterableDatasetShard) and not stream.drop_last:
        _replace(loader.base_dataloader, "num_workers", 0, until)  # They would each read a copy.
        return _replace(stream, "dataset", _Source(stream.dataset, stream), until)
    is_filled = isinstance(sampler, BatchSamplerShard) and sampler.even_batches
    if is_filled and sampler.batch_size and not sampler.drop_last:
        source = _Source(sampler.batch_sampler, sampler, loader.dataset)
        return _replace(sampler, "batch_sampler", source, until)
    return None


class _Step:
    """Stands for `prediction_step`."""

    def __init__(self, trainer: Any, loader: Any, source: _Source | None) -> None:
        self._trainer, self._loader, self._source = trainer, loader, source
        self._step, self._count_items = trainer.prediction_step, trainer._get_num_items_in_batch
        self._items: Any = None

    def __call__(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        from accelerate.utils import find_batch_size

        loader = self._loader
        if loader.end_of_dataloader:
            # A loader of a stream does not know how many samples its last step has.
            if self._source is not None and (rest := self._source.rest()):
                loader.remainder = len(rest)
                return self._last_step(rest, self._source.rows, model, *args, **kwargs)
            if isinstance(loader.dataset, IterableDataset) and counting.data_group().size == 1:
                loader.remainder = find_batch_size(inputs)
        return self._step(model, inputs, *args, **kwargs)

    def _last_step(self, rest: list[Any], rows: int, *args: Any, **kwargs: Any) -> Any:
        """A step may gather, so all have as many rows: the full batches, and then the short one."""
        group = counting.data_group()
        batches = [rest[start : start + rows] for start in range(0, len(rest), rows)]
        full = len(rest) // rows
        places = [min(group.rank, full - 1)] * bool(full) + [full] * (full < len(batches))
        results = {place: self._evaluate(batches[place], *args, **kwargs) for place in places}
        loss, weight, outputs = results.get(group.rank, results[places[-1]])
        if loss is not None:
            weight = torch.as_tensor(weight * (group.rank in results)).to(loss.device)
            own = torch.where(weight > 0, loss * weight, 0)  # The mean of no tokens is NaN.
            loss = all_reduce(own, group=group) / all_reduce(weight, group=group)
        return loss, *map_leaves(outputs, Tensor, self._trainer.accelerator.pad_across_processes)

    def _evaluate(self, samples: list[Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns their own mean loss, how many items that is over, and the other outputs."""
        with contextlib.ExitStack() as stack:
            _replace(self._trainer.args, "average_tokens_across_devices", False, stack)
            _replace(self._trainer, "_get_num_items_in_batch", self._note_items, stack)
            loss, *outputs = self._step(model, self._loader.collate_fn(samples), *args, **kwargs)
        return loss, len(samples) if self._items is None else self._items, outputs

    def _note_items(self, *args: Any) -> Any:
        self._items = self._count_items(*args)
        return self._items

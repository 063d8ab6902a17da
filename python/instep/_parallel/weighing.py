"""Weighs the losses of micro-batches, so that they add up to the batch's.

The first backward pass needs the weights of micro-batches whose losses are yet to be computed. So
those are foretold from the batch, and each is compared with its cross entropies when they come.
"""

import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from instep._parallel.micro_batches import rows_of, tensors_in
from instep._runtime import rehearsal
from instep._runtime.collectives import all_reduce
from instep._runtime.mesh import Group

Weight = Callable[[Any], Tensor | float]

_PLACE_OF_TARGET: dict[Any, int] = {
    nn.functional.cross_entropy: 1,
    nn.functional.nll_loss: 1,
    nn.functional.linear_cross_entropy: 2,
}
_UNKNOWN_MEAN = (
    "forward_backward cannot tell from the batch what this cross entropy is the mean over, and so "
    "how much each micro-batch counts. Pass weight=, a function that gives that number for a "
    "micro-batch."
)


@dataclass(frozen=True)
class _CrossEntropy:
    target: Tensor
    ignored: int
    is_plain_mean: bool

    @staticmethod
    def of(target: Tensor, options: Mapping[str, Any]) -> "_CrossEntropy":
        ignored = options["ignore_index"]
        is_mean = options["reduction"] == "mean"
        is_mean &= options.get("size_average") is not False and options.get("reduce") is not False
        is_plain_mean = is_mean and options["weight"] is None
        return _CrossEntropy(target, -100 if ignored is None else ignored, is_plain_mean)

    def count(self) -> Tensor:
        return self.target.ne(self.ignored).sum()


class _Watcher(TorchFunctionMode):
    """Keeps each cross entropy over class indices."""

    def __init__(self) -> None:
        self.seen: list[_CrossEntropy] = []

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        place = _PLACE_OF_TARGET.get(func)
        if place and not args[place].is_floating_point():
            self.seen.append(_CrossEntropy.of(args[place], kwargs))
        return func(*args, **kwargs) if kwargs else func(*args)


@dataclass(frozen=True)
class _Labels:
    """Counts those of a micro-batch that a cross entropy is the mean over."""

    # Among the batch's tensors.
    place: int
    is_shifted: bool
    ignored: int

    @staticmethod
    def find(call: _CrossEntropy, micro_batch: Any) -> "_Labels | None":
        tensors, target = tensors_in(micro_batch), call.target.cpu()
        labels = micro_batch.get("labels") if isinstance(micro_batch, Mapping) else None
        # A first batch without padding may have inputs that equal its labels.
        for place in sorted(range(len(tensors)), key=lambda i: (tensors[i] is not labels, -i)):
            if tensors[place].is_floating_point():
                continue
            x = tensors[place].cpu()
            if x.flatten().equal(target.flatten()):
                return _Labels(place, False, call.ignored)
            # A language model shifts them.
            has_rows = x.dim() == 2 and target.numel() % len(x) == 0
            if has_rows and x[:, 1:].equal(target.reshape(len(x), -1)[:, : x.size(1) - 1]):
                return _Labels(place, True, call.ignored)
        return None

    def __call__(self, micro_batch: Any) -> Tensor:
        labels = tensors_in(micro_batch)[self.place]
        return (labels[..., 1:] if self.is_shifted else labels).ne(self.ignored).sum()


# For each model, loss and kind of batch that has had a cross entropy. Looking takes a read.
_Found = dict[Hashable, _Labels | None]
_found: weakref.WeakKeyDictionary[nn.Module, _Found] = weakref.WeakKeyDictionary()


class Weighing:
    """The mean over the group of the sums of what it returns is the whole batch's loss."""

    def __init__(
        self,
        micro_batches: list[Any],
        group: Group,
        given: Weight | None,
        model: nn.Module,
        loss: Any,
    ) -> None:
        self._micro_batches, self._group, self._given = micro_batches, group, given
        first = micro_batches[0]
        keys = tuple(first) if isinstance(first, Mapping) else len(tensors_in(first))
        self._kind: Any = getattr(loss, "__code__", type(loss)), keys
        self._found = _found.setdefault(model, {})
        self._weights: list[Tensor | float] = []
        self._shares: list[Tensor] = []
        # How many labels each cross entropy has for so many of the last one's, if not as many.
        self._sizes: list[int] = []

    def share_of(self, index: int, compute: Callable[[], Tensor]) -> Tensor:
        if len(self._micro_batches) == self._group.size == 1:
            return compute()
        watcher = _Watcher()
        if self._given:
            loss = compute()
        else:
            with watcher:
                loss = compute()
        if not self._shares:
            self._foretell(index, watcher.seen)
            self._share_out(loss)
        if not rehearsal.director:
            self._verify(self._weights[index], watcher.seen)
        share = self._shares[index]
        return loss.where(share > 0, 0) * share  # A mean over no labels is NaN.

    def _foretell(self, index: int, seen: list[_CrossEntropy]) -> None:
        """From the first micro-batch to be computed."""
        first = self._micro_batches[index]
        if seen and self._kind not in self._found:
            self._found[self._kind] = _Labels.find(seen[-1], first)
        if weight := self._given or self._found.get(self._kind):
            self._weights = list(map(weight, self._micro_batches))
        else:
            # Another replica's rows may be longer, so they count by their labels too.
            sizes, rows = [call.target.numel() for call in seen], rows_of(first)
            labels = sizes[-1] if sizes else rows
            self._weights = [labels * rows_of(each) // rows for each in self._micro_batches]
            self._sizes = sizes if len(set(sizes)) > 1 else []
        if seen:
            self._weights[index] = seen[-1].count()

    def _share_out(self, loss: Tensor) -> None:
        dtype = torch.promote_types(loss.dtype, torch.float32)
        own = torch.stack([torch.as_tensor(x).to(loss.device, dtype) for x in self._weights])
        total = own.sum()
        if self._group.size > 1:
            # One weight suits several cross entropies only if they are in one proportion on all.
            proportion = sum(self._sizes) / max(self._sizes[-1], 1) if self._sizes else 0.0
            pair = torch.stack([total, torch.tensor(proportion, dtype=dtype).to(loss.device)])
            total, mean = all_reduce(pair, "mean", self._group)
            if self._sizes and not rehearsal.director:
                _require((mean - pair[1]).abs() <= 1e-6 * pair[1])
        self._shares = [x.clone() for x in (own / total).nan_to_num().detach()]

    def _verify(self, weight: Tensor | float, seen: list[_CrossEntropy]) -> None:
        sizes = self._sizes or [1] * len(seen)
        if seen and (len(sizes) != len(seen) or not all(call.is_plain_mean for call in seen)):
            raise ValueError(_UNKNOWN_MEAN)
        for call, size in zip(seen, sizes, strict=False):
            _require(call.count() * sizes[-1] == weight * size)


def _require(condition: Tensor) -> None:
    """Reads nothing. The host checks a condition that it has, and the device checks any other."""
    try:
        torch._assert_async(condition, _UNKNOWN_MEAN)
    except RuntimeError as error:
        if not str(error).startswith(_UNKNOWN_MEAN):
            raise
        raise ValueError(_UNKNOWN_MEAN) from None

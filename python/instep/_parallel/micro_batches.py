"""Cuts a batch into micro-batches, and weighs their losses so that they add up to the batch's."""

import sys
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from instep._base.trees import leaves_of, map_parts
from instep._parallel.lending import lending
from instep._runtime import rehearsal
from instep._runtime.collectives import all_reduce
from instep._runtime.mesh import Group
from instep._sharding.checksums import is_due

Weight = Callable[[Any], Tensor | float]


def rows_of(batch: Any) -> int:
    """A tensor with one row beside longer ones, as positions may have, is for all of them."""
    lengths = {len(x) for x in _tensors_in(batch) if x.dim()}
    if len(lengths - {1}) > 1 or not lengths or 0 in lengths:
        raise ValueError(
            "forward_backward cuts a batch along the first dimension of its tensors, which has "
            f"the sizes {sorted(lengths)}. Give them all one row for each sample."
        )
    return max(lengths)


def cut(batch: Any, count: int) -> list[Any]:
    """Into copies, since views at other offsets would each make another program."""
    if count == 1:
        return [batch]
    rows = rows_of(batch)

    def has_rows(x: Any) -> bool:
        if isinstance(x, Tensor | np.ndarray):
            return x.shape[:1] == (rows,)
        is_list = isinstance(x, list | tuple) and x is not batch
        return is_list and len(x) == rows and not _tensors_in(x)

    def part(index: int) -> Any:
        first, end = (rows * i // count for i in (index, index + 1))

        def of(x: Any) -> Any:
            return x[first:end].clone() if isinstance(x, Tensor) else x[first:end]

        return map_parts(batch, has_rows, of)

    return list(map(part, range(count)))


def backward(outputs: Sequence[Tensor], grads: Sequence[Tensor] | None = None) -> None:
    """Outside any autocast that the caller has opened for the forward pass."""
    # Fabric's wrapper raises in a backward pass that it has not been told of.
    fabric = getattr(sys.modules.get("lightning.fabric.wrappers"), "__dict__", {})
    told = [(fabric, name, True) for name in fabric.keys() & {"_in_fabric_backward"}]
    with torch.autocast(outputs[0].device.type, enabled=False), lending(told):
        torch.autograd.backward(outputs, grads)


def _tensors_in(batch: Any) -> list[Tensor]:
    return [x for x in leaves_of(batch) if isinstance(x, Tensor)]


@dataclass(frozen=True)
class _Labels:
    """Counts those that a cross entropy is the mean over."""

    # Among the batch's tensors.
    place: int
    is_shifted: bool
    ignored: int

    def __call__(self, micro_batch: Any) -> Tensor:
        labels = _tensors_in(micro_batch)[self.place]
        return (labels[..., 1:] if self.is_shifted else labels).ne(self.ignored).sum()


class _Watcher(TorchFunctionMode):
    """Keeps the arguments of each cross entropy over class indices."""

    def __init__(self) -> None:
        self.seen: list[dict[str, Any]] = []

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_loss = func in (nn.functional.cross_entropy, nn.functional.nll_loss)
        if is_loss and not args[1].is_floating_point():
            self.seen.append({"target": args[1], **kwargs})
        return func(*args, **(kwargs or {}))

    def find_weight(self, micro_batch: Any) -> Weight:
        if not self.seen:
            return rows_of
        tensors, target = _tensors_in(micro_batch), self.seen[-1]["target"].cpu()
        ignored = self.seen[-1]["ignore_index"]
        labels = micro_batch.get("labels") if isinstance(micro_batch, Mapping) else None
        # A first batch without padding may have inputs that equal its labels.
        for place in sorted(range(len(tensors)), key=lambda i: (tensors[i] is not labels, -i)):
            if tensors[place].is_floating_point():
                continue
            x = tensors[place].cpu()
            if x.flatten().equal(target.flatten()):
                return _Labels(place, False, ignored)
            # A language model shifts them.
            rows = (
                target.reshape(len(x), -1)
                if x.dim() == 2 and target.numel() % len(x) == 0
                else None
            )
            if rows is not None and x[:, 1:].equal(rows[:, : x.size(1) - 1]):
                return _Labels(place, True, ignored)
        return rows_of

    def verify(self, weight: Weight, micro_batch: Any) -> None:
        def is_mean_over_that(call: dict[str, Any]) -> bool:
            target = call["target"].cpu()
            expected = target.numel() if weight is rows_of else int(weight(micro_batch))
            is_plain = call["weight"] is None and call["reduction"] == "mean"
            return is_plain and int(target.ne(call["ignore_index"]).sum()) == expected

        if not rehearsal.director and not all(map(is_mean_over_that, self.seen)):
            raise ValueError(
                "forward_backward cannot tell from the batch what this cross entropy is the mean "
                "over, and so how much each micro-batch counts. Pass weight=, a function that "
                "gives that number for a micro-batch."
            )


@dataclass
class _Finding:
    """For one model, loss and kind of batch."""

    weight: Weight | None = None
    batches: int = 0


_known: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, _Finding]] = weakref.WeakKeyDictionary()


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
        self._micro_batches, self._group = micro_batches, group
        first = micro_batches[0]
        keys = tuple(first) if isinstance(first, Mapping) else len(_tensors_in(first))
        key: Any = getattr(loss, "__code__", type(loss)), keys
        self._finding = (
            _Finding(given) if given else _known.setdefault(model, {}).setdefault(key, _Finding())
        )
        self._finding.batches += 1
        # Code of the user's may make its labels in a way that one batch does not show.
        is_stock = loss is None and type(model).__module__.startswith(("transformers.", "peft."))
        self._verifies = not given and not is_stock and is_due(self._finding.batches)
        self._shares: list[Tensor] = []

    def share_of(self, index: int, compute: Callable[[], Tensor]) -> Tensor:
        if len(self._micro_batches) == self._group.size == 1:
            return compute()
        weight, micro_batch = self._finding.weight, self._micro_batches[index]
        if weight is None or self._verifies:
            with _Watcher() as watcher:
                loss = compute()
            weight = weight or watcher.find_weight(micro_batch)
            watcher.verify(weight, micro_batch)
            self._finding.weight = weight
        else:
            loss = compute()
        if not self._shares:
            counts = [weight(each) for each in self._micro_batches]
            dtype = torch.promote_types(loss.dtype, torch.float32)
            own = torch.stack([torch.as_tensor(x).to(loss.device, dtype) for x in counts])
            total = own.sum()
            if self._group.size > 1:
                total = all_reduce(total, "mean", self._group)
            self._shares = [x.clone() for x in (own / total).nan_to_num().detach()]
        share = self._shares[index]
        return loss.where(share > 0, 0) * share  # A mean over no labels is NaN.

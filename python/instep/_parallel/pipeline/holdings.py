"""A pipeline's tensors: shards that one stage holds all of, and the others none.

So the model keeps its names, and optimizers, clipping and checkpoints need to know nothing of
stages. While a schedule runs, each stage sees its own as if there were no pipeline.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from instep._parallel.lending import Loan, lending
from instep._parallel.pipeline.links import Links
from instep._parallel.pipeline.partition import Partition, Slot
from instep._parallel.pipeline.stand_ins import StandIns
from instep._parallel.tensor.layers import SplitLayer
from instep._runtime import job
from instep._runtime.collectives import gather_objects
from instep._runtime.mesh import Group
from instep._sharding.layout import Layout, all_of, layout_of, layout_or_whole, local_shape, locally
from instep._sharding.shard import as_plain, as_shard, local_of


@dataclass
class _Holding:
    slots: list[Slot]
    # As its stage sees it.
    layout: Layout | None
    shape: torch.Size
    # A weight that is tied across stages has one owner. The others borrow it for each schedule,
    # and give back its gradient.
    owner: int = field(init=False)
    borrowers: list[int] = field(init=False)
    parameter: Tensor | None = field(init=False)

    def __post_init__(self) -> None:
        self.owner, *self.borrowers = sorted({rank for x in self.slots for rank in x.ranks})
        self.parameter = self.slots[0].tensor if self.slots[0].is_parameter else None

    @property
    def tensor(self) -> Tensor:
        """Moving a module, or its forward pass, may replace a buffer."""
        return self.slots[0].tensor if self.parameter is None else self.parameter


class Holdings:
    def __init__(self, partition: Partition) -> None:
        """Drops what other stages hold."""
        self._group = group = partition.group
        by_tensor: dict[int, list[Slot]] = {}
        for slot in partition.slots:
            by_tensor.setdefault(id(slot.tensor), []).append(slot)
        self._all = [
            _Holding(slots, layout_of(slots[0].tensor), local_shape(slots[0].tensor))
            for slots in by_tensor.values()
        ]
        self._own = [each for each in self._all if each.owner == group.rank]
        outside = (x for x in partition.slots if not x.is_in_a_block)
        absent = [x for x in outside if group.rank not in x.ranks]
        for holding in (each for each in self._all if each.owner != group.rank):
            tensor = holding.tensor
            layout = Layout(layout_or_whole(tensor).whole_shape, (), (group,))
            with locally():
                tensor.grad = None
                tensor.data = tensor.new_zeros((0, *holding.shape[1:])[: tensor.dim()])
            as_shard(tensor, layout)
        for slot in absent:  # They run on stand-ins, which are whole.
            if isinstance(vars(slot.module).get("forward"), SplitLayer):
                del slot.module.forward
        self._borrowed: dict[int, Tensor] = {}
        self.stand_ins = StandIns(absent)

    def own_parameters(self, tied: bool) -> list[nn.Parameter]:
        own = (x for x in self._own if x.parameter is not None and bool(x.borrowers) == tied)
        return [x.tensor for x in own]  # type: ignore[misc]

    def seal(self) -> None:
        """Once this stage's tensors are cut along the other axes. Every replica calls it."""
        for holding in self._own:
            holding.layout = layout_of(holding.tensor)
        own = [layout_or_whole(x.tensor) for x in self._all]
        everyones = gather_objects(own, self._group)
        for place, holding in enumerate(self._all):
            if holding.owner != self._group.rank:
                shift = job.ordinal() - self._group.ordinals[holding.owner]
                self._show(holding.tensor, _without_pieces(everyones[holding.owner][place], shift))
        self._show_own()

    def _show(self, tensor: Tensor, layout: Layout) -> None:
        groups = (*layout.split_over, self._group)
        as_shard(tensor, replace(layout, split_over=groups, pipeline=self._group))

    def _show_own(self) -> None:
        for holding in self._own:
            shape = local_shape(holding.tensor)
            self._show(holding.tensor, holding.layout or all_of(shape))

    @contextlib.contextmanager
    def as_a_stage(self, links: Links) -> Iterator[None]:
        try:
            for holding in self._own:
                if holding.layout:
                    as_shard(holding.tensor, holding.layout)
                elif layout_of(holding.tensor):
                    as_plain(holding.tensor)
            with lending([*self.stand_ins.loans(), *self._borrow(links)]):
                yield
        finally:
            self._show_own()

    def _borrow(self, links: Links) -> Iterator[Loan]:
        rank, self._borrowed = self._group.rank, {}
        for place, holding in enumerate(self._all):
            tensor = holding.tensor
            for borrower in holding.borrowers if holding.owner == rank else ():
                links.send([local_of(tensor)], borrower)
            if rank not in holding.borrowers:
                continue
            [copy] = links.receive([(holding.shape, tensor.dtype)], holding.owner)
            self._borrowed[place] = copy.requires_grad_(tensor.requires_grad)
            if holding.layout:
                as_shard(copy, holding.layout)
            yield from ((x.table, x.name, copy) for x in holding.slots if rank in x.ranks)

    def with_gradients(self) -> list[int]:
        """The places of the tensors for which this stage has one."""
        own = {i: x.tensor for i, x in enumerate(self._all) if x.owner == self._group.rank}
        with locally():
            return [place for place, x in (own | self._borrowed).items() if x.grad is not None]

    def settle_gradients(self, everyones: list[list[int]], links: Links) -> None:
        """Takes each rank's `with_gradients`."""
        rank, found = self._group.rank, list(map(set, everyones))
        for place, holding in enumerate(self._all):
            with locally():
                tensor = holding.tensor
                for borrower in (each for each in holding.borrowers if place in found[each]):
                    if rank == borrower:
                        links.send([self._borrowed[place].grad], holding.owner)  # type: ignore[list-item]
                    if rank == holding.owner:  # Through autograd, for the sake of its hooks.
                        [grad] = links.receive([(holding.shape, tensor.dtype)], borrower)
                        torch.autograd.backward(tensor, grad)
                # An optimizer then has the same entries on every stage.
                if rank != holding.owner and tensor.grad is None and any(place in x for x in found):
                    tensor.grad = torch.zeros_like(tensor)
        self._borrowed = {}


def _without_pieces(layout: Layout, shift: int) -> Layout:
    """For the replica so many ordinals further on, whose groups are shifted alike."""

    def shifted(group: Group) -> Group:
        return Group(tuple(each + shift for each in group.ordinals), group.rank)

    return Layout(
        layout.whole_shape,
        (),
        tuple(map(shifted, layout.split_over)),
        layout.data and shifted(layout.data),
        layout.expert and shifted(layout.expert),
    )

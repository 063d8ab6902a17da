"""Which stage runs each block of a model, and which replica holds each tensor."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from instep._base.modules import modules_down_to
from instep._parallel.blocks import main_stack
from instep._runtime.mesh import Group
from instep._sharding.shard import is_bare

# A plan's style for a module outside the blocks.
EVERY_STAGE = "every_stage"
_OTHER_AXES = 'Give those replicas to "data", with shard="parameters", or to "tensor".'


@dataclass(frozen=True)
class Slot:
    """Where a module keeps a parameter or a saved buffer. A tied one has several."""

    path: str
    module: nn.Module
    table: dict[str, Any]
    name: str
    # Those whose stages use it there.
    ranks: tuple[int, ...]
    is_in_a_block: bool

    @property
    def tensor(self) -> Tensor:
        return self.table[self.name]  # type: ignore[no-any-return]

    @property
    def is_parameter(self) -> bool:
        return self.table is self.module._parameters


class Partition:
    """Making one checks the model, and changes nothing. Stage s runs on the rank s % P."""

    def __init__(
        self, model: nn.Module, group: Group, interleave: int, shared: Iterable[nn.Module]
    ) -> None:
        self.group, self.stage_count = group, group.size * interleave
        self._stack, self.blocks = main_stack(model)
        self._check(model)
        base, extra = divmod(len(self.blocks), self.stage_count)
        # The last stage has the head too, so the earlier ones take what is left over.
        sizes = [base + (stage < extra) for stage in range(self.stage_count)]
        self.bounds = [0, *itertools.accumulate(sizes)]
        self.ancestors = modules_down_to(model, self._stack)
        self.slots = list(self._slots(model, {x for each in shared for x in each.modules()}))

    def rank_of(self, stage: int) -> int:
        return stage % self.group.size

    def rank_of_block(self, index: int) -> int:
        return self.rank_of(sum(index >= end for end in self.bounds[1:]))

    def _check(self, model: nn.Module) -> None:
        kind, count = type(model).__name__, len(self.blocks)
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            raise ValueError(
                f"parallelize: a pipeline divides one list of blocks, and a {kind} has an "
                f"encoder's and a decoder's. {_OTHER_AXES}"
            )
        if count < self.stage_count:
            raise ValueError(
                f"parallelize: {self.stage_count} stages need as many blocks in a ModuleList or a "
                f"Sequential, and this {kind} has {count}. Use a smaller pipeline or interleave. "
                f"{_OTHER_AXES}"
            )
        if len(set(self.blocks)) < count:
            raise ValueError(
                f"parallelize: {self._stack or kind} holds one module several times, so no stage "
                "can tell its own calls. Make a module for each place; they may share weights."
            )
        if any(map(is_bare, model.parameters())):
            raise ValueError(
                "parallelize: a pipeline cannot hold fairscale's or torch_xla's shards. Use "
                "instep.nn's layers, or shard=."
            )

    def _slots(self, model: nn.Module, shared: set[nn.Module]) -> Iterator[Slot]:
        """What is defined before the blocks is taken to run before them, as it usually does."""
        last = self.group.size - 1
        in_blocks: dict[nn.Module, tuple[int, ...]] = {}
        for index, block in enumerate(self.blocks):
            for module in block.modules():
                in_blocks[module] = (*in_blocks.get(module, ()), self.rank_of_block(index))
        ends = {**_embeddings(model, "input", 0), **_embeddings(model, "output", last)}
        is_after = False
        for path, module in model.named_modules():
            is_after |= module in in_blocks
            ranks = in_blocks.get(module, (ends.get(module, last * is_after),))
            if module in self.ancestors:
                ranks = (0, last)  # Nothing tells on which side of the blocks these are used.
            if module in shared and module not in in_blocks:
                ranks = tuple(range(last + 1))
            # Other buffers, such as a table of positions, stay on all.
            holds_buffers = module in in_blocks or (
                module not in self.ancestors
                and (bool(module._parameters) or isinstance(module, _NormBase))
            )
            for table in (module._parameters, module._buffers)[: 1 + holds_buffers]:
                for name, tensor in table.items():
                    if tensor is not None and name not in module._non_persistent_buffers_set:
                        yield Slot(path, module, table, name, ranks, module in in_blocks)


def _embeddings(model: Any, side: str, rank: int) -> dict[nn.Module, int]:
    """Transformers' models name those, wherever they are defined."""
    try:
        found = getattr(model, f"get_{side}_embeddings")()
    except (AttributeError, NotImplementedError):
        return {}
    return dict.fromkeys(found.modules(), rank) if isinstance(found, nn.Module) else {}

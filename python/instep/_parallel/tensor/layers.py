"""How one layer is split over a tensor group: its part of the weights, and its forward pass.

These serve both the layers of `instep.nn` and a plain model's own, which keep their classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from instep._base.native import core
from instep._runtime import job
from instep._runtime.mesh import Group
from instep._sharding.cutting import keep_share, share_of
from instep._sharding.layout import all_of, layout_of, locally
from instep._sharding.shard import as_shard
from instep._sharding.whole import cut_in_step, gather_in_step, refuse_transforms


@dataclass
class SplitLayer:
    """Stands as the module's `forward`. It reads the weights anew at each call."""

    module: Any
    group: Group
    # Whether its split side has this rank's shape, for code that is written as parallel.
    is_local: bool = True
    divides_tokens: bool = False

    def install(self) -> None:
        for name, (dim, parts) in self.cuts().items():
            parameter = getattr(self.module, name)
            # A tied weight is cut once.
            if parameter is not None and self.group.size > 1 and not layout_of(parameter):
                # On the host, so that no replica's program differs from another's by an offset.
                keep_share(parameter, dim, self.group, parts, on_host=True)
        self.module.forward = self

    def cuts(self) -> dict[str, tuple[int, int]]:
        """For each parameter that is split: the dimension, and the number of equal parts there."""
        raise NotImplementedError

    def held_tokens(self) -> core.Tokens:
        """Inference keeps no activations, so it would gain nothing."""
        is_training = self.module.training or torch.is_grad_enabled()
        return core.Tokens.DIVIDED if self.divides_tokens and is_training else core.Tokens.ALL

    def _own(self, name: str) -> Any:
        """This rank's part. Pruning may have made it whole, and `.forward` skips a gather."""
        refuse_transforms()
        value = getattr(self.module, name)
        layout = layout_of(value)
        if value is None or (layout and not layout.data):
            return value
        whole = gather_in_step(value, layout) if layout else value
        if self.group.size == 1 or name not in self.cuts():
            return whole
        dim, parts = self.cuts()[name]
        return cut_in_step(
            whole, *share_of(all_of(whole.shape), whole.shape, dim, self.group, parts)
        )

    def _matrix(self) -> Tensor:
        weight: Tensor = self._own("weight")
        with locally():
            return weight.t() if output_dim(self.module) else weight


@dataclass(kw_only=True)
class Column(SplitLayer):
    features: int
    parts: int = 1
    gathers: bool = False

    def cuts(self) -> dict[str, tuple[int, int]]:
        return {"weight": (output_dim(self.module), self.parts), "bias": (0, self.parts)}

    def __call__(self, x: Tensor) -> Tensor:
        y = self._own_features(x, feeds_row=self.is_local and not self.gathers)
        if self.is_local and not self.gathers:
            return y
        join = core.gather_features if self._gathers_at_once(y) else core.as_whole_features
        return join(y, self.features, self.parts, self.group.ordinals)

    def _gathers_at_once(self, y: Tensor) -> bool:
        return self.gathers or not y.is_xla  # type: ignore[attr-defined]

    def _own_features(self, x: Tensor, feeds_row: bool) -> Tensor:
        return core.column_linear(
            x, self._matrix(), self._own("bias"), self.held_tokens(), feeds_row, self.group.ordinals
        )


class Head(Column):
    """Gives logits over a vocabulary."""

    def _gathers_at_once(self, y: Tensor) -> bool:
        return not (self.module.training and y.requires_grad and y.is_xla)  # type: ignore[attr-defined]


@dataclass(kw_only=True)
class Row(SplitLayer):
    scatters: bool = False

    def cuts(self) -> dict[str, tuple[int, int]]:
        return {"weight": (1 - output_dim(self.module), 1)}

    def __call__(self, x: Tensor) -> Tensor:
        matrix, ordinals = self._matrix(), self.group.ordinals
        if not self.is_local and x.is_xla and self.is_whole(x):  # type: ignore[attr-defined]
            x = core.own_features(x, ordinals)
        elif self.scatters or (not self.is_local and self.is_whole(x)):
            x = core.scatter_to_region(x, -1, ordinals)
        return core.row_linear(x, matrix, self._own("bias"), self.held_tokens(), ordinals)

    def is_whole(self, x: Tensor) -> bool:
        module = self.module
        return bool(x.size(-1) == (module.nx if output_dim(module) else module.in_features))


class Embedding(SplitLayer):
    def cuts(self) -> dict[str, tuple[int, int]]:
        return {"weight": (0, 1)}

    def __call__(self, ids: Tensor) -> Tensor:
        table = self.module
        return core.vocabulary_embedding(
            ids, self._own("weight"), table.num_embeddings, table.padding_idx, self.group.ordinals
        )


def install() -> None:
    nn.modules.module.register_module_module_registration_hook(_refuse_late_adapter)
    core.recognize_shards_by(_is_shard)


def restore_shards(module: nn.Module) -> None:
    """A split layer that an earlier release pickled holds plain parameters with layouts."""
    if isinstance(vars(module).get("forward"), SplitLayer):
        for parameter in module.parameters(recurse=False):
            if layout := layout_of(parameter):
                as_shard(parameter, layout)


def _refuse_late_adapter(_parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "base_layer" and isinstance(getattr(child, "forward", None), SplitLayer):
        raise ValueError("This layer is already split. Add adapters before parallelize.")


def _is_shard(parameter: Tensor, ordinals: Sequence[int]) -> bool:
    layout, members = layout_of(parameter), set(ordinals or range(job.world_size()))
    return layout is not None and any(set(each.ordinals) == members for each in layout.split_over)


def is_linear(module: nn.Module) -> bool:
    """A subclass with a forward pass of its own is not: splitting would replace that."""
    return type(module).forward is nn.Linear.forward or output_dim(module) == 1


def output_dim(module: nn.Module) -> int:
    """Transformers' Conv1D is a linear layer whose weight is transposed."""
    return int(type(module).__name__ == "Conv1D" and hasattr(module, "nf"))


def check_divides(what: str, count: int, unit: str, group: Group) -> None:
    if count % group.size:
        sizes = ", ".join(str(size) for size in range(1, min(count, 64) + 1) if count % size == 0)
        raise ValueError(
            f"{what} has {count} {unit}, which do not divide among {group.size} replicas. "
            f"Use a tensor size among {sizes}."
        )

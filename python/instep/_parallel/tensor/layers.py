"""How one layer is split over a tensor group: its part of the weights, and its forward pass.

These serve both the layers of `instep.nn` and a plain model's own, which keep their classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from instep._base.native import core
from instep._runtime import job
from instep._runtime.mesh import Group, sizes_that_divide
from instep._sharding.cutting import Parts, keep_share, share_of, sizes_of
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

    def cuts(self) -> dict[str, tuple[int, Parts]]:
        """For each parameter that is split: the dimension, and the parts that lie along it."""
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
        if value is None or (layout and not layout.must_be_gathered):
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
    parts: Parts = 1
    gathers: bool = False
    # A projection whose heads do not divide among the group is gathered, for each to copy its own.
    head_size: int | None = None

    def cuts(self) -> dict[str, tuple[int, Parts]]:
        return {"weight": (output_dim(self.module), self.parts), "bias": (0, self.parts)}

    def __call__(self, x: Tensor) -> Tensor:
        y = self._own_features(x, feeds_row=self.is_local and not self.gathers)
        if self.is_local and not self.gathers:
            return y
        if isinstance(self.parts, int):
            return self._as_whole(y, self.features, self.parts)
        sizes = sizes_of(self.parts, self.features)
        own = y.split([-(-size // self.group.size) for size in sizes], -1)
        projections = zip(own, sizes, strict=True)
        return torch.cat([self._as_whole(x.clone(), size, 1) for x, size in projections], -1)

    def cuts_a_head(self, features: int) -> bool:
        """Whether the ranks' parts of a projection of that size are not whole heads."""
        size = self.head_size
        return size is not None and features % size == 0 and features // size % self.group.size != 0

    def _as_whole(self, y: Tensor, features: int, parts: int) -> Tensor:
        is_gathered = self._gathers_at_once(y) or self.cuts_a_head(features // parts)
        join = core.gather_features if is_gathered else core.as_whole_features
        return join(y, features, parts, self.group.ordinals)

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

    def cuts(self) -> dict[str, tuple[int, Parts]]:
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
    def cuts(self) -> dict[str, tuple[int, Parts]]:
        return {"weight": (0, 1)}

    def __call__(self, ids: Tensor) -> Tensor:
        table = self.module
        return core.vocabulary_embedding(
            ids, self._own("weight"), table.num_embeddings, table.padding_idx, self.group.ordinals
        )


class CustomEmbedding(Embedding):
    """For a subclass that does more than look words up, as Gemma's scales them. Its code runs."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _SplitLookUp(self):
            return type(self.module).forward(self.module, *args, **kwargs)


class _SplitLookUp(TorchFunctionMode):
    """Any other use of the table gathers it, as for every shard."""

    def __init__(self, layer: Embedding) -> None:
        self._layer = layer

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        table, kwargs = self._layer.module, kwargs or {}
        if (
            func is nn.functional.embedding
            and args[1] is table.weight
            and all(value == getattr(table, option) for option, value in kwargs.items())
        ):
            return Embedding.__call__(self._layer, args[0])
        return func(*args, **kwargs)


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
        raise ValueError(
            f"{what} has {count} {unit}, which do not divide among {group.size} replicas. "
            f"Use a tensor size among {sizes_that_divide(count, most=64)}."
        )

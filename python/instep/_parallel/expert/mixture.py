"""Divides each mixture's experts among a group whose members have different tokens.

Every member sees all the group's tokens, and computes only its own experts' share of them. So
shapes are fixed, however the tokens are routed, and none is dropped.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from instep._parallel.axes import Axes
from instep._parallel.calls import AroundForward
from instep._parallel.lending import can_be_lent_weights, lending, with_scaled_gradient
from instep._parallel.tensor.experts import is_experts
from instep._runtime.collectives import all_gather, all_reduce, reduce_scatter
from instep._runtime.mesh import Group, sizes_that_divide
from instep._sharding.cutting import keep_share
from instep._sharding.layout import layout_or_whole, set_layout
from instep._sharding.shard import as_shard


@dataclass
class TokenCount:
    """Members may have different numbers of tokens, and all pad to the largest."""

    group: Group
    _own: int = -1
    _largest: int = -1
    _next_layer: int = -1

    def padded(self, own: int, layer: int | None = None) -> int:
        """Asking waits for the device, so the later layers of a pass take the first's answer."""
        is_recomputed = torch._C._current_graph_task_id() >= 0
        if own != self._own or is_recomputed or layer not in (None, self._next_layer):
            largest = all_reduce(torch.tensor(own, device="cpu"), "max", self.group)
            self._own, self._largest = own, int(largest)
        self._next_layer = -1 if layer is None or is_recomputed else layer + 1
        return self._largest


def padded_rows(x: Tensor, rows: int, value: int = 0) -> Tensor:
    if len(x) == rows:
        return x
    return torch.cat([x, x.new_full((rows - len(x), *x.shape[1:]), value)])


@dataclass
class _OwnExperts(AroundForward):
    group: Group
    tokens: TokenCount
    # Those of one stack are numbered in a row.
    layer: int

    def call(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        module, group = self.module, self.group
        layouts = [layout_or_whole(x) for x in module.parameters(recurse=False)]
        is_at_hand = all(x.expert and not x.must_be_gathered for x in layouts)
        if not is_at_hand or not can_be_lent_weights(module):
            # As in a copy of the model, nothing has lent them. They gather themselves, whole.
            return self.forward(hidden_states, top_k_index, top_k_weights)  # type: ignore[no-any-return]
        rows = self.tokens.padded(len(hidden_states), self.layer)
        tokens, choices, weights = all_gather(
            [
                padded_rows(hidden_states, rows),
                padded_rows(top_k_index, rows, -1),
                padded_rows(top_k_weights, rows),
            ],
            group=group,
        )
        count = module.num_experts // group.size
        own = choices - group.rank * count
        own = own.masked_fill((own < 0) | (own >= count), count)  # Transformers skips these.
        loans = [
            (module._parameters, name, self._lent(x))
            for name, x in module.named_parameters(recurse=False)
        ]
        traits = [(vars(module), "num_experts", count), (vars(module), "_is_expert_parallel", True)]
        with lending([*loans, *(each for each in traits if each[1] in vars(module))]):
            partial = self.forward(tokens, own, weights)
        if not partial.requires_grad:  # A loop that met no token still takes part in backward.
            partial = partial + (tokens[:0].sum() + weights[:0].sum()).to(partial.dtype)
        total: Tensor = reduce_scatter(partial, group=group)
        return total[: len(hidden_states)].clone()

    def _lent(self, weight: Tensor) -> Tensor:
        """It serves all the members' losses, whose mean is what counts."""
        layout, own = layout_or_whole(weight), with_scaled_gradient(weight, 1 / self.group.size)
        return as_shard(own, layout) if len(layout.split_over) > 1 else own


class Mixtures:
    """Making one checks the model, and changes nothing."""

    def __init__(self, model: nn.Module, axes: Axes) -> None:
        self._group = group = axes.expert
        # The balancing loss shares it, and under an expert axis that covers the whole batch.
        self.tokens = TokenCount(axes.batch if group.size > 1 else group)
        found = {name: x for name, x in model.named_modules() if is_experts(x)}
        self._modules = found if group.size > 1 else {}
        if group.size > 1 and not found:
            raise ValueError(
                f"parallelize: a {type(model).__name__} has none of Transformers' mixtures of "
                "experts that route by top_k_index, and so no experts to divide. "
                'Give those replicas to "data", with shard="parameters".'
            )
        for name, module in self._modules.items():
            self._check(name, module)

    def _check(self, name: str, module: nn.Module) -> None:
        count: int = module.num_experts  # type: ignore[assignment]
        if count % self._group.size:
            raise ValueError(
                f"parallelize: {name} has {count} experts, which do not divide among "
                f"{self._group.size} replicas. Use an expert size among {sizes_that_divide(count)}."
            )
        if name.endswith(".base_layer"):
            raise ValueError(
                f"parallelize: the experts of {name} have an adapter, so they cannot be divided. "
                'Adapt other layers, or give those replicas to "data", with shard="parameters".'
            )
        for key, parameter in module.named_parameters():
            if "." in key or parameter.shape[:1] != (count,):
                raise ValueError(
                    f"parallelize: the experts of {name} share {key}, so they cannot be divided. "
                    'Give those replicas to "data", with shard="parameters".'
                )

    def split(self) -> None:
        layer, stack = 0, None
        for name, module in self._modules.items():
            for parameter in module.parameters():
                keep_share(parameter, 0, self._group, on_host=True)
                set_layout(parameter, replace(layout_or_whole(parameter), expert=self._group))
            own_stack = [part for part in name.split(".") if not part.isdigit()]
            layer, stack = layer + (1 if own_stack == stack else 2), own_stack
            _OwnExperts(module, self._group, self.tokens, layer).install()

"""ZeRO-1 as an optimizer, for a model that stays whole."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import instep
from instep._cutting import keep_share
from instep._divided_optimizer import MASTER, DividedOptimizer
from instep._layout import layout_of, set_layout
from instep._mesh import Group
from instep._optimizers import parameters_of

from ..core._collectives import Groups, own_group


class ZeroRedundancyOptimizer(DividedOptimizer):
    """Each replica steps its rows of every parameter. Call `step`, which averages the gradients.

    As in torch_xla, it clips the gradients to a norm of 1 unless told otherwise.
    """

    def __init__(
        self,
        params: Any,
        optimizer_class: Callable[..., Optimizer],
        optimizer_dtype: torch.dtype | None = None,
        grad_clipping: bool = True,
        max_norm: float | None = None,
        pin_layout: bool = True,
        sharding_groups: Groups = None,
        grad_norm_groups: Groups = None,
        lazy_init: bool = False,
        bucket_cap_mb_all_gather: int = 0,
        bucket_cap_mb_reduce_scatter: int = 0,
        use_grad_acc_hook: bool = False,
        save_master_weights: bool = False,
        higher_cc_precision: bool = False,
        **defaults: Any,
    ) -> None:
        super().__init__(params, defaults)
        self.optimizer_class = optimizer_class
        self.optimizer_dtype = optimizer_dtype or torch.float32
        self.grad_clipping = grad_clipping
        self.max_norm = 1.0 if max_norm is None else max_norm
        self.sharding_groups = sharding_groups
        self.grad_norm_groups = grad_norm_groups
        self.save_master_weights = save_master_weights
        self.higher_cc_precision = higher_cc_precision
        self.grad_norm: Tensor | None = None
        self.inited = False
        if use_grad_acc_hook:
            for parameter in parameters_of(self):
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(self._add_to_main_grad)
        if not lazy_init:
            self.init_zero()

    def init_zero(self) -> None:
        self._group = own_group(self.sharding_groups)
        self._check_suits_shards()
        # A tensor, so that no replica's program differs from another's by an offset.
        self._rank = torch.tensor([self._group.index(instep.ordinal())], device="cpu")
        groups = [
            group | {"params": [nn.Parameter(self._own_rows(each)) for each in group["params"]]}
            for group in self.param_groups
        ]
        self.base_optimizer = self.optimizer_class(groups, **self.defaults)
        _copy_options(self.base_optimizer, self)  # Schedulers need the options left to default.
        self.inited = True

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        if not self.inited:
            raise RuntimeError("With lazy_init=True, call init_zero() before the first step.")
        loss = torch.enable_grad()(closure)() if closure else None
        if pairs := [pair for pair in self._pairs() if _gradient(pair[0]) is not None]:
            self._follow(pairs)
            self._reduce(pairs)
            if self.grad_clipping:
                self._clip([shard for _, shard in pairs])
            _copy_options(self, self.base_optimizer)
            self.base_optimizer.step(**kwargs)
            self.base_optimizer.zero_grad()
            _copy_options(self.base_optimizer, self)
            self._gather(pairs)
        return loss

    def zero_grad(self, set_to_none: bool = False) -> None:
        super().zero_grad(set_to_none)
        for parameter in parameters_of(self):
            vars(parameter).pop("main_grad", None)

    def state_dict(self) -> dict[str, Any]:
        """This replica's part."""
        state = super().state_dict()
        state["base_state"] = self.base_optimizer.state_dict()["state"]
        state["shape_info"] = self.get_shape_info()
        if self.save_master_weights:
            state["sharded_master_weights"] = dict(enumerate(x.data for _, x in self._pairs()))
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.init_zero()
        base = {"state": state_dict["base_state"], "param_groups": state_dict["param_groups"]}
        self.base_optimizer.load_state_dict(base)
        if weights := state_dict.get("sharded_master_weights"):
            self._set_masters(weights, state_dict)
            self._gather(list(self._pairs()))

    def share_of(self, parameter: Tensor) -> Tensor:
        share = torch.empty(parameter.shape or (1,), device="meta")
        if layout := layout_of(parameter):
            set_layout(share, layout)
        group = own_group(self.sharding_groups)
        keep_share(share, 0, Group(tuple(group), group.index(instep.ordinal())))
        return share

    def shares_state_dict(self) -> dict[str, Any]:
        state = dict(self.base_optimizer.state_dict()["state"])
        pairs = list(self._pairs())
        self._follow(pairs)
        for index, (parameter, shard) in enumerate(pairs):
            if self.save_master_weights or shard.dtype != parameter.dtype:
                state[index] = state.get(index, {}) | {MASTER: shard.detach()}
        return super().state_dict() | {"state": state}

    def load_shares_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = state_dict["state"]
        weights = {index: each.pop(MASTER) for index, each in state.items() if MASTER in each}
        self.load_state_dict(state_dict | {"state": {}, "base_state": state})
        self._set_masters(weights, state_dict)
        if weights and self.save_master_weights:
            self._gather(list(self._pairs()))

    def get_shape_info(self) -> dict[int, torch.Size]:
        return dict(enumerate(parameter.shape for parameter in parameters_of(self)))

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(parameters_of(self), parameters_of(self.base_optimizer), strict=True)

    def _padded(self, x: Tensor) -> Tensor:
        x = torch.atleast_1d(x)
        missing = -len(x) % len(self._group)
        return torch.cat([x, x.new_zeros(missing, *x.shape[1:])]) if missing else x

    def _check_suits_shards(self) -> None:
        layouts = filter(None, map(layout_of, parameters_of(self)))
        for group in {group for layout in layouts for group in layout.split_over if group.size > 1}:
            is_unjoined = self.grad_clipping and self.grad_norm_groups is None
            if len({*group.ordinals} & {*self._group}) > 1 or is_unjoined:
                raise ValueError(
                    f"The parameters are already shards, among replicas {list(group.ordinals)}. "
                    "Pass sharding_groups of replicas that hold the same shards, and "
                    "grad_norm_groups of those that do not, or use an optimizer such as AdamW."
                )

    def _own_rows(self, parameter: Tensor) -> Tensor:
        padded, count = self._padded(parameter.detach()), len(self._group)
        parts = torch.unflatten(padded, 0, (count, len(padded) // count))
        return parts.index_select(0, self._rank.to(parts.device))[0].to(self.optimizer_dtype)

    @torch.no_grad()
    def _follow(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """Takes in what was loaded or written into the model. The rest keeps its extra digits."""
        for parameter, shard in pairs:
            rows = self._own_rows(parameter)
            is_unchanged = rows.to(parameter.dtype) == shard.to(parameter.dtype)
            shard.copy_(torch.where(is_unchanged, shard, rows))

    @torch.no_grad()
    def _set_masters(self, weights: dict[int, Tensor], state_dict: dict[str, Any]) -> None:
        indices = (index for group in state_dict["param_groups"] for index in group["params"])
        for index, (_, shard) in zip(indices, self._pairs(), strict=True):
            if index in weights:
                shard.copy_(weights[index])

    def _add_to_main_grad(self, parameter: Any) -> None:
        """Micro-batches accumulate in the optimizer's dtype."""
        grad, parameter.grad = parameter.grad.to(self.optimizer_dtype), None
        parameter.main_grad = (
            parameter.main_grad + grad if hasattr(parameter, "main_grad") else grad
        )

    def _reduce(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        grads = [self._padded(_gradient(parameter)) for parameter, _ in pairs]
        if self.higher_cc_precision:
            grads = [grad.to(self.optimizer_dtype) for grad in grads]
        means = instep.reduce_scatter(grads, 0, "mean", self._group)
        for (_, shard), mean in zip(pairs, means, strict=True):
            shard.grad = mean.to(self.optimizer_dtype)

    def _clip(self, shards: list[Any]) -> None:
        squares = torch.stack([shard.grad.square().sum() for shard in shards]).sum()
        squares = instep.all_reduce(squares, group=self._group)
        if self.grad_norm_groups is not None:
            squares = instep.all_reduce(squares, group=own_group(self.grad_norm_groups))
        self.grad_norm = squares.sqrt()
        nn.utils.clip_grads_with_norm_(shards, self.max_norm, self.grad_norm)

    @torch.no_grad()
    def _gather(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        wholes = instep.all_gather([shard.to(x.dtype) for x, shard in pairs], 0, self._group)
        for (parameter, _), whole in zip(pairs, wholes, strict=True):
            parameter.copy_(whole[: len(parameter)] if parameter.dim() else whole[0])


def _gradient(parameter: Tensor) -> Any:
    return getattr(parameter, "main_grad", parameter.grad)


def _copy_options(source: Optimizer, target: Optimizer) -> None:
    for given, taken in zip(source.param_groups, target.param_groups, strict=True):
        taken.update({name: value for name, value in given.items() if name != "params"})

"""Instep's ZeRO-1 as an optimizer. The model stays whole, and its copy here is sharded."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import instep
from instep._base.native import core
from instep._base.optimizers import parameters_of
from instep._parallel.data.sharded_state import State
from instep._runtime.mesh import Group
from instep._sharding.divided_optimizer import MASTER, DividedOptimizer
from instep._sharding.layout import layout_of, local_shape, set_layout
from instep._sharding.shard import local_of

from ..core._collectives import Groups, own_group

_NAME = "the optimizer's parameters"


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
        ordinals = own_group(self.sharding_groups)
        self._group = Group(tuple(ordinals), ordinals.index(instep.ordinal()))
        self._check_suits_shards()
        self._masters = {each: self._master_of(each) for each in parameters_of(self)}
        masters = list(self._masters.values())
        self._shards = State(masters, [0] * len(masters), self._group, keeps_whole=False, bare=True)
        groups = [
            group | {"params": [self._masters[each] for each in group["params"]]}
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
        trained = (x for x in enumerate(self._masters) if _gradient(x[1]) is not None)
        if places := dict(trained):
            self._follow(places.values())
            self._reduce(places)
            if self.grad_clipping:
                self._clip([self._masters[each] for each in places.values()])
            _copy_options(self, self.base_optimizer)
            self.base_optimizer.step(**kwargs)
            self.base_optimizer.zero_grad()
            _copy_options(self.base_optimizer, self)
            self._gather(places)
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
            state["sharded_master_weights"] = dict(enumerate(x.data for x in self._shards.shards))
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.init_zero()
        base = {"state": state_dict["base_state"], "param_groups": state_dict["param_groups"]}
        self.base_optimizer.load_state_dict(base)
        if weights := state_dict.get("sharded_master_weights"):
            self._set_masters(weights, state_dict)
            self._gather(dict(enumerate(self._masters)))

    def share_of(self, parameter: Tensor) -> Tensor:
        if not self.inited:
            self.init_zero()
        return self._masters[parameter]

    def shares_state_dict(self) -> dict[str, Any]:
        state = dict(self.base_optimizer.state_dict()["state"])
        self._follow(self._masters)
        for index, (parameter, shard) in enumerate(self._masters.items()):
            if self.save_master_weights or shard.dtype != parameter.dtype:
                state[index] = state.get(index, {}) | {MASTER: shard.detach()}
        return super().state_dict() | {"state": state}

    def load_shares_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = state_dict["state"]
        weights = {index: each.pop(MASTER) for index, each in state.items() if MASTER in each}
        self.load_state_dict(state_dict | {"state": {}, "base_state": state})
        self._set_masters(weights, state_dict)
        if weights and self.save_master_weights:
            self._gather(dict(enumerate(self._masters)))

    def get_shape_info(self) -> dict[int, torch.Size]:
        return dict(enumerate(parameter.shape for parameter in parameters_of(self)))

    def _master_of(self, parameter: Tensor) -> nn.Parameter:
        values = torch.atleast_1d(local_of(parameter)).to(self.optimizer_dtype, copy=True)
        master = nn.Parameter(values)
        if layout := layout_of(parameter):
            set_layout(master, layout)
        return master

    def _check_suits_shards(self) -> None:
        layouts = filter(None, map(layout_of, parameters_of(self)))
        for group in {group for layout in layouts for group in layout.split_over if group.size > 1}:
            is_unjoined = self.grad_clipping and self.grad_norm_groups is None
            if len({*group.ordinals} & {*self._group.ordinals}) > 1 or is_unjoined:
                raise ValueError(
                    f"The parameters are already shards, among replicas {list(group.ordinals)}. "
                    "Pass sharding_groups of replicas that hold the same shards, and "
                    "grad_norm_groups of those that do not, or use an optimizer such as AdamW."
                )

    @torch.no_grad()
    def _follow(self, parameters: Iterable[Tensor]) -> None:
        """Takes in what was loaded or written into the model. The rest keeps its extra digits."""
        for parameter in parameters:
            shard, whole = self._masters[parameter], torch.atleast_1d(local_of(parameter))
            padding = (0, 0) * (whole.dim() - 1) + (0, -len(whole) % self._group.size)
            padded = nn.functional.pad(whole, padding)
            rows = core.scatter_to_region(padded, 0, self._group.ordinals).to(shard.dtype)
            is_unchanged = rows.to(parameter.dtype) == shard.to(parameter.dtype)
            shard.copy_(torch.where(is_unchanged, shard, rows))

    @torch.no_grad()
    def _set_masters(self, weights: dict[int, Tensor], state_dict: dict[str, Any]) -> None:
        indices = (index for group in state_dict["param_groups"] for index in group["params"])
        for index, shard in zip(indices, self._shards.shards, strict=True):
            if index in weights:
                shard.copy_(weights[index])

    def _add_to_main_grad(self, parameter: Any) -> None:
        """Micro-batches accumulate in the optimizer's dtype."""
        grad, parameter.grad = parameter.grad.to(self.optimizer_dtype), None
        parameter.main_grad = (
            parameter.main_grad + grad if hasattr(parameter, "main_grad") else grad
        )

    def _reduce(self, places: dict[int, Tensor]) -> None:
        grads = [torch.atleast_1d(local_of(_gradient(parameter))) for parameter in places.values()]
        if self.higher_cc_precision:
            grads = [grad.to(self.optimizer_dtype) for grad in grads]
        shards = [self._masters[parameter] for parameter in places.values()]
        means = self._shards.scatter(_NAME, list(places), grads, shards)
        for shard, mean in zip(shards, means, strict=True):
            shard.grad = mean.to(self.optimizer_dtype)

    def _clip(self, shards: list[Any]) -> None:
        groups: list[Any] = [self._group.ordinals]
        if self.grad_norm_groups is not None:
            groups.append(own_group(self.grad_norm_groups))
        self.grad_norm = core.total_norm([([shard.grad for shard in shards], groups)], 2.0)
        nn.utils.clip_grads_with_norm_(shards, self.max_norm, self.grad_norm)

    @torch.no_grad()
    def _gather(self, places: dict[int, Tensor]) -> None:
        shards = [self._masters[parameter].to(parameter.dtype) for parameter in places.values()]
        wholes = self._shards.gather(_NAME, list(places), shards)
        for parameter, whole in zip(places.values(), wholes, strict=True):
            local_of(parameter).copy_(whole.view(local_shape(parameter)))


def _gradient(parameter: Tensor) -> Any:
    return getattr(parameter, "main_grad", parameter.grad)


def _copy_options(source: Optimizer, target: Optimizer) -> None:
    for given, taken in zip(source.param_groups, target.param_groups, strict=True):
        taken.update({name: value for name, value in given.items() if name != "params"})

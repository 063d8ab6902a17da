"""FSDP as a wrapper, over Instep's sharded state."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import instep
from instep._base.trees import map_leaves
from instep._parallel.data.reducer import Reducer, reducers_of
from instep._parallel.data.sharded_state import shard_state
from instep._parallel.gradients import watch_shards
from instep._parallel.save_guard import sign_own_files
from instep._runtime import spmd
from instep._runtime.mesh import Group
from instep._sharding.layout import layout_of

from ...core._collectives import Groups, own_group
from .state_dict_utils import WRAPPED, plain_name
from .wrap import wrap_children


class _Wrapper(nn.Module):
    _child = WRAPPED

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.add_module(self._child, module)

    @property
    def module(self) -> Any:
        return self._modules[self._child]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or self._child not in vars(self).get("_modules", ()):
                raise
            return getattr(self.module, name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]


class XlaFullyShardedDataParallel(_Wrapper):
    """Shards those parameters of `module` that no inner wrapper has. Make the optimizer afterwards.

    Arguments that only tune torch_xla's schedule or storage are accepted, and change nothing.
    """

    def __init__(
        self,
        module: nn.Module,
        reshard_after_forward: bool = True,
        flatten_parameters: bool = False,
        execute_sharding_on_init: bool = True,
        optimization_barrier_in_forward: bool = True,
        optimization_barrier_in_backward: bool = True,
        sync_on_finalization: bool = False,
        disable_reshard_on_root: bool = True,
        compute_dtype: torch.dtype | None = None,
        buffer_dtype: torch.dtype | None = None,
        fp32_reduce_scatter: bool = False,
        sharding_groups: Groups = None,
        sharding_rank: int | None = None,
        sharding_world_size: int | None = None,
        shard_param_on_dim_0: bool = False,
        pin_layout_in_collective_ops: bool = True,
        reduce_scatter_bucket_size_mb: int | None = 0,
        coalesce_all_gather_ops: bool = False,
        auto_wrap_policy: Callable[..., bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        param_init_fn: Callable[[nn.Module], None] | None = None,
        mark_step_on_finalization: bool = False,
    ) -> None:
        if spmd.is_on():
            raise RuntimeError(
                "XlaFullyShardedDataParallel shards among replicas, and SPMD mode has only one. "
                "Use SpmdFullyShardedDataParallel, or leave the mode off."
            )
        if isinstance(module, XlaFullyShardedDataParallel):
            raise ValueError("This module is already an XlaFullyShardedDataParallel. Wrap it once.")
        ordinals = own_group(sharding_groups)
        group = Group(tuple(ordinals), ordinals.index(instep.ordinal()))
        _check_implied("sharding_rank", sharding_rank, group.rank)
        _check_implied("sharding_world_size", sharding_world_size, group.size)
        if auto_wrap_policy is not None:
            wrap = functools.partial(
                auto_wrapper_callable or XlaFullyShardedDataParallel,
                compute_dtype=compute_dtype,
                buffer_dtype=buffer_dtype,
                sharding_groups=sharding_groups,
                param_init_fn=param_init_fn,
            )
            shared = _shared_parameters(module)

            def wrap_unless_tied(child: nn.Module) -> nn.Module:
                # A tied weight must belong to a wrapper that is around all of its uses.
                is_tied = not shared.isdisjoint(child.parameters())
                return child if is_tied else wrap(child)

            wrap_children(module, auto_wrap_policy, wrap_unless_tied)
        _materialize(module, param_init_fn)
        # Transformers finds the model at `.module.module`.
        super().__init__(_Wrapper(module.to(instep.device())))
        self.rank, self.world_size = group.rank, group.size
        self._ordinals = ordinals
        self.compute_dtype = compute_dtype or torch.float32
        if dtype := buffer_dtype or compute_dtype:
            _cast_buffers(module, dtype)
        whole = shard_state(module, group, "parameters", bare=True)
        whole = [x for x in whole if not reducers_of([x])]
        if whole and group.size > 1:
            Reducer(whole, group)
        watch_shards(module.modules())
        for each in module.modules():
            sign_own_files(each)
        for parameter in module.parameters():
            parameter._is_sharded = True  # type: ignore[attr-defined]  # Lightning checks this.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.compute_dtype == torch.float32:
            return super().forward(*args, **kwargs)
        args, kwargs = map_leaves((args, kwargs), Tensor, self._cast)
        with torch.autocast("xla", self.compute_dtype):
            return super().forward(*args, **kwargs)

    def _cast(self, x: Tensor) -> Tensor:
        return x.to(self.compute_dtype) if x.is_floating_point() else x

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return instep.no_sync(self)

    @property
    def params_with_grad(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.grad is not None]

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, groups: Groups = None
    ) -> Tensor:
        if groups and set(own_group(groups)) != set(self._ordinals):
            raise ValueError(
                "clip_grad_norm_ takes the norm over the replicas that share the model, "
                f"{self._ordinals}, not {own_group(groups)}. Pass sharding_groups, or no groups."
            )
        return instep.clip_grad_norm_(self.parameters(), max_norm, norm_type)

    def get_original_names_and_sharded_parameters(self) -> Iterable[tuple[str, nn.Parameter]]:
        return [(plain_name(name), parameter) for name, parameter in self.named_parameters()]

    def get_shard_metadata(self) -> dict[str, Any]:
        """What consolidation needs beside each replica's `state_dict`."""
        layouts = {name: layout_of(x) for name, x in self.named_parameters(remove_duplicate=False)}
        shapes = {name: list(layout.whole_shape) for name, layout in layouts.items() if layout}
        return {"world_size": self.world_size, "rank": self.rank, "whole_shapes": shapes}


def _cast_buffers(module: nn.Module, dtype: torch.dtype) -> None:
    for each in module.modules():
        # A norm's statistics must have the dtype of its weights, which autocast leaves alone.
        if not isinstance(each, nn.modules.batchnorm._NormBase):
            for buffer in filter(Tensor.is_floating_point, each.buffers(recurse=False)):
                buffer.data = buffer.to(dtype)


def _check_implied(name: str, given: int | None, implied: int) -> None:
    if given not in (None, implied):
        raise ValueError(
            f"{name} is {given}, but sharding_groups makes it {implied}. List each group's "
            f"replicas in the order of their ranks, and leave {name} out."
        )


def _shared_parameters(module: nn.Module) -> set[nn.Parameter]:
    uses = collections.Counter(x for _, x in module.named_parameters(remove_duplicate=False))
    return {parameter for parameter, count in uses.items() if count > 1}


def _materialize(module: Any, initialize: Callable[[nn.Module], None] | None) -> None:
    if not any(parameter.is_meta for parameter in module.parameters()):
        return
    if initialize is not None:
        initialize(module)
        return
    for each in _on_meta(module):
        if not hasattr(each, "reset_parameters"):
            raise ValueError(
                f"A {type(each).__name__} is on the meta device, and has no reset_parameters "
                "method to give it values. Pass param_init_fn."
            )
        each.to_empty(device="cpu", recurse=False).reset_parameters()


def _on_meta(module: nn.Module) -> Iterator[Any]:
    return (m for m in module.modules() if any(x.is_meta for x in m.parameters(recurse=False)))

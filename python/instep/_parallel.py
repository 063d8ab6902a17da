"""Spreads a model over a mesh."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from instep import _device_module, _job
from instep._batch_norm import synchronize_batch_norms
from instep._collectives import broadcast
from instep._comparison import check_built_alike, named_state
from instep._layout import layout_of
from instep._mesh import Group, Mesh, group_along
from instep._native import core
from instep._parallel_models import remember
from instep._save_guard import guard_save_pretrained
from instep._shard_gradients import watch_shards
from instep._sharded_state import check_kind, shard_state, states_of
from instep._splitter import Splitter
from instep._weights import loading_of

Model = TypeVar("Model", bound=nn.Module)


class Reducer(core.GradientReducer):
    """It lives as a hook on each of its parameters."""

    # While set, an accumulation's last pass is yet to come, inside the optimizer's closure.
    awaits_closure = False

    def __init__(self, parameters: list[nn.Parameter], group: Group) -> None:
        super().__init__(parameters, group.ordinals)
        self.group = group
        for parameter in parameters:
            if parameter.is_floating_point() or parameter.is_complex():
                # A frozen parameter takes no hook, and may be thawed later.
                was_trained = parameter.requires_grad
                parameter.requires_grad_().register_post_accumulate_grad_hook(self)
                parameter.requires_grad_(was_trained)

    def reduce(self) -> None:
        if not self.awaits_closure:
            super().reduce()


def reducers_of(parameters: Iterable[Tensor]) -> list[Reducer]:
    found: dict[Reducer, None] = {}
    for parameter in parameters:
        if hooks := parameter._post_accumulate_grad_hooks:
            for hook in hooks.values():
                if isinstance(hook, Reducer):
                    found[hook] = None
    return list(found)


def parallelize(
    model: Model,
    mesh: Mesh,
    plan: Mapping[str, str] | None = None,
    shard: str | None = None,
    sequence_parallel: bool = False,
    weights: str | os.PathLike[str] | None = None,
) -> Model:
    """Moves `model` to the device and spreads it over `mesh`, in place. Returns it.

    Every replica starts from the first one's weights, or from the safetensors at `weights`, which
    a model on the meta device needs.

    Along "data", gradients are averaged as each backward pass ends, batch norms use the whole
    batch, and dropout differs. `shard` also divides the "optimizer" state, or the "parameters" too.

    Along "tensor", layers are split as `plan` says, such as {"*.up": "column", "*.down": "row"}.
    GPT-2, Llama and BERT need none. `sequence_parallel` also splits the tokens between them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize takes a torch.nn.Module, not {type(model).__name__}.")
    check_kind("parallelize", shard)
    data, tensor = group_along(mesh, "data"), group_along(mesh, "tensor")
    if data.size * tensor.size != _job.world_size():
        raise ValueError(
            f'parallelize knows the axes "data" and "tensor", but {mesh} has another axis. '
            f"Use Mesh(data={_job.world_size()}), or Mesh(data=D, tensor=T)."
        )
    if reductions_of(model.parameters()) or any(
        getattr(module, "_instep_is_split", False) for module in model.modules()
    ):
        raise ValueError("This model, or a part of it, is already parallel. Call parallelize once.")
    load = loading_of(model, weights)
    for name, value in named_state(model):
        if nn.parameter.is_lazy(value) or (value.is_meta and not load):
            raise ValueError(
                f"parallelize: {name} has no values yet. Load or initialize it first, "
                "or pass weights=."
            )
    splitter = Splitter(model, tensor, plan, sequence_parallel)

    if tensor.size > 1:
        _equalize(model, tensor)
        _equalize_random_state(tensor)
        splitter.split()
        model._instep_is_split = True  # type: ignore[assignment]
    if not load:
        model.to(_job.device())
    core.set_random_stream(data.rank)
    if data.size > 1:
        _equalize(model, data)
        synchronize_batch_norms(model, data)
    whole = list(model.parameters()) if shard is None else shard_state(model, data, shard)
    if load:
        load()
    # Hooks come last, since loading gives the parameters new tensors.
    if data.size > 1:
        Reducer(whole, data)
    if shard is not None:
        watch_shards(model.modules())
    if _job.world_size() > 1:
        remember(model)
        guard_save_pretrained(model)
    return model


def reductions_of(parameters: Iterable[Tensor]) -> list[Any]:
    """All that reduce these parameters' gradients along the data axis."""
    parameters = list(parameters)
    return [*reducers_of(parameters), *states_of(parameters)]


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Lets gradients accumulate on each replica. The next backward pass outside reduces the sum."""
    with contextlib.ExitStack() as restore:
        for reduction in reductions_of(model.parameters()):
            restore.callback(reduction.pause, reduction.pause(True))
        yield


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Clips by the norm of the whole model's gradient, in any layout, and returns that norm."""
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for reduction in reductions_of(parameters):
        reduction.reduce()  # In case every backward pass was under `no_sync`.
    return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)


@torch.no_grad()
def _equalize(model: nn.Module, group: Group) -> None:
    check_built_alike(model, group)
    tensors = [x for _, x in named_state(model) if not x.is_meta and not _is_split(x, group)]
    on_device = [tensor for tensor in tensors if not tensor.is_cpu]
    # The host's go one at a time, so that it never holds the model twice.
    for batch in [on_device, *([tensor] for tensor in tensors if tensor.is_cpu)]:
        for tensor, first in zip(batch, broadcast(batch, group=group), strict=True):
            tensor.copy_(first)
    _job.sync()


def _is_split(tensor: Tensor, group: Group) -> bool:
    layout = layout_of(tensor)
    return layout is not None and group in layout.split_over


def _equalize_random_state(group: Group) -> None:
    _device_module.set_rng_state(broadcast(_device_module.get_rng_state(), group=group))

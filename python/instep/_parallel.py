"""Makes a model data-parallel."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from instep import _job
from instep._batch_norm import synchronize_batch_norms
from instep._collectives import GroupLike, broadcast, gather_objects, ordinals_of
from instep._mesh import Group, Mesh, group_along
from instep._native import core

Model = TypeVar("Model", bound=nn.Module)


class Reducer(core.GradientReducer):
    """It lives as a hook on each of its parameters."""

    def __init__(self, parameters: list[nn.Parameter], group: Group) -> None:
        super().__init__(parameters, group.ordinals)
        self.group = group
        for parameter in parameters:
            if parameter.is_floating_point() or parameter.is_complex():
                # A frozen parameter takes no hook, and may be thawed later.
                was_trained = parameter.requires_grad
                parameter.requires_grad_().register_post_accumulate_grad_hook(self)
                parameter.requires_grad_(was_trained)


def reducers_of(parameters: Iterable[Tensor]) -> list[Reducer]:
    found: dict[Reducer, None] = {}
    for parameter in parameters:
        if hooks := parameter._post_accumulate_grad_hooks:
            for hook in hooks.values():
                if isinstance(hook, Reducer):
                    found[hook] = None
    return list(found)


def parallelize(model: Model, mesh: Mesh) -> Model:
    """Moves `model` to the device and makes it data-parallel, in place. Returns it.

    Every replica gets the first one's weights. From then on, gradients are averaged as each
    backward pass ends, batch norms use the whole batch, and dropout differs between replicas.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize takes a torch.nn.Module, not {type(model).__name__}.")
    group = group_along(mesh, "data")
    if group.size != _job.world_size():
        raise ValueError(
            f"parallelize splits only the batch, but {mesh} has another axis. "
            f"Use Mesh(data={_job.world_size()})."
        )
    if reducers_of(model.parameters()):
        raise ValueError("This model, or a part of it, is already parallel. Call parallelize once.")
    for name, tensor in _named_state(model):
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise ValueError(f"parallelize: {name} has no values yet. Load or initialize it first.")

    model.to(_job.device())
    core.set_random_stream(group.rank)
    if group.size > 1:
        _equalize(model, group)
        synchronize_batch_norms(model, group)
        Reducer(list(model.parameters()), group)
    return model


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Lets gradients accumulate on each replica. The next backward pass outside reduces the sum."""
    with contextlib.ExitStack() as restore:
        for reducer in reducers_of(model.parameters()):
            restore.callback(reducer.pause, reducer.pause(True))
        yield


def assert_replicas_equal(model: nn.Module, group: GroupLike = None) -> None:
    """Raises AssertionError, on every member, naming the first tensor whose bits differ."""
    digests = [(name, _digest(tensor)) for name, tensor in _named_state(model)]
    if difference := _first_difference(digests, group):
        raise AssertionError(f"The replicas differ: {difference}.")


def _named_state(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(model.named_parameters(), model.named_buffers())


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _digest(tensor: Tensor) -> str:
    data = tensor.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{_describe(tensor)} with digest {hashlib.sha256(data.data).hexdigest()[:12]}"


def _first_difference(facts: list[tuple[str, str]], group: GroupLike) -> str | None:
    ordinals = ordinals_of(group) or range(_job.world_size())
    everyones = gather_objects(facts, group)
    for first, *others in itertools.zip_longest(*everyones, fillvalue=("a tensor", "missing")):
        for ordinal, other in zip(ordinals[1:], others, strict=True):
            if other != first:
                return (
                    f"{first[0]} is {first[1]} on replica {ordinals[0]}, "
                    f"and {other[0]} is {other[1]} on replica {ordinal}"
                )
    return None


@torch.no_grad()
def _equalize(model: nn.Module, group: Group) -> None:
    named = list(_named_state(model))
    if difference := _first_difference([(name, _describe(x)) for name, x in named], group):
        raise ValueError(f"parallelize: the replicas built different models: {difference}.")
    tensors = [tensor for _, tensor in named]
    for tensor, first in zip(tensors, broadcast(tensors, group=group), strict=True):
        tensor.copy_(first)
    _job.sync()

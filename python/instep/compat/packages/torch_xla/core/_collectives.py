"""xla_model's collectives. They carry no gradient; those of `functions` do."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import instep
from instep._runtime import spmd
from instep._runtime.collectives import gather_objects

from .. import runtime
from .._steps import sync
from ._transfer import _maybe_convert_to_cpu

REDUCE_SUM = "sum"
REDUCE_MUL = "mul"
REDUCE_AND = "and"
REDUCE_OR = "or"
REDUCE_MIN = "min"
REDUCE_MAX = "max"

Groups = Sequence[Sequence[int]] | None

_OPS = {"sum": "sum", "mul": "product", "and": "and", "or": "or", "min": "min", "max": "max"}


def own_group(groups: Groups) -> list[int]:
    """The one of `groups` that holds this replica. None stands for one group of all."""
    if spmd.is_on():
        if any(len(group) > 1 for group in groups or ()):
            raise ValueError(
                f"In SPMD mode there is one replica, and XLA adds the collectives, so {groups} "
                "cannot be groups. Write the op on whole tensors, and mark its result."
            )
        return [instep.ordinal()]
    for group in groups or [range(instep.world_size())]:
        if instep.ordinal() in group:
            return list(group)
    raise ValueError(f"Replica {instep.ordinal()} is in none of the groups {groups}.")


def _op(reduce_type: str) -> str:
    if reduce_type not in _OPS:
        raise ValueError(f"reduce_type must be one of {list(_OPS)}, not {reduce_type!r:.80}.")
    return _OPS[reduce_type]


def _check_count(name: str, count: int, group: list[int]) -> None:
    if count != len(group):
        raise ValueError(f"{name} is {count}, but the group has {len(group)} replicas.")


def _deliver(results: Any, output: Any = None, scale: float = 1.0) -> Any:
    """Scales a tensor or a list of them, and puts it in `output` if there is one."""
    if not isinstance(results, Tensor):
        if output is not None and len(output) != len(results):
            raise ValueError(f"output has {len(output)} tensors, for {len(results)} inputs.")
        places = [None] * len(results) if output is None else output
        done = [_deliver(each, place, scale) for each, place in zip(results, places, strict=True)]
        return done if output is None else output
    if scale != 1:
        results = (results * scale).to(results.dtype)
    if output is None:
        return results
    if output.shape != results.shape:
        output.resize_(results.shape)
    return output.copy_(results)


# torch.compile cannot look inside Instep's collectives, so it gets these two as ops.
@torch.library.custom_op("instep_compat::all_reduce", mutates_args=())
def _traced_all_reduce(x: Tensor, op: str, group: list[int]) -> Tensor:
    return instep.all_reduce(x, op, group or None)


@torch.library.custom_op("instep_compat::all_gather", mutates_args=())
def _traced_all_gather(x: Tensor, dim: int, group: list[int]) -> Tensor:
    return instep.all_gather(x, dim, group or None)


@_traced_all_reduce.register_fake
def _shape_of_all_reduce(x: Tensor, op: str, group: list[int]) -> Tensor:
    return x.new_empty(x.shape)


@_traced_all_gather.register_fake
def _shape_of_all_gather(x: Tensor, dim: int, group: list[int]) -> Tensor:
    shape = list(x.shape) or [1]
    shape[dim] *= len(group)
    return x.new_empty(shape)


own_group._dynamo_marked_constant = True  # type: ignore[attr-defined]


@torch.no_grad()
def all_reduce(
    reduce_type: str,
    inputs: Any,
    scale: float = 1.0,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    """Returns a new tensor for a tensor, and reduces a list of them in place."""
    op, group = _op(reduce_type), own_group(groups)
    if len(own_group(None)) == 1:
        scale = 1.0  # torch_xla does nothing in a job of one.
    if isinstance(inputs, Tensor):
        reduce: Any = _traced_all_reduce if torch.compiler.is_compiling() else instep.all_reduce
        return _deliver(reduce(inputs, op, group), scale=scale)
    return _deliver(instep.all_reduce(inputs, op, group), inputs, scale) if inputs else inputs


@torch.no_grad()
def all_gather(
    value: Any,
    dim: int = 0,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    gather: Any = _traced_all_gather if torch.compiler.is_compiling() else instep.all_gather
    return _deliver(gather(value, dim, own_group(groups)), output)


@torch.no_grad()
def reduce_scatter(
    reduce_type: str,
    input: Any,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    group = own_group(groups)
    _check_count("shard_count", shard_count, group)
    parts = instep.reduce_scatter(input, scatter_dim, _op(reduce_type), group)
    return _deliver(parts, output, scale)


def _without_buckets(collective: Callable[..., Any]) -> Callable[..., Any]:
    """A list travels as one collective, in messages of bounded size, so there is no cap to set."""

    @functools.wraps(collective)
    def bucketized(*args: Any, bucket_cap_mb: int = 160, **kwargs: Any) -> Any:
        if "input_list" in kwargs:
            kwargs["value" if collective is all_gather else "input"] = kwargs.pop("input_list")
        return collective(*args, **kwargs)

    return bucketized


all_gather_bucketized = _without_buckets(all_gather)
reduce_scatter_bucketized = _without_buckets(reduce_scatter)


def all_reduce_bucketized_gradients(
    gradients: Iterable[Tensor],
    scale: float,
    groups: Groups,
    pin_layout: bool,
    bucket_cap_mb: int = 0,
) -> None:
    all_reduce(REDUCE_SUM, list(gradients), scale, groups)


@torch.no_grad()
def all_to_all(
    value: Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensor:
    group = own_group(groups)
    _check_count("split_count", split_count, group)
    return instep.all_to_all(value, split_dimension, concat_dimension, group)


@torch.no_grad()
def collective_permute(value: Tensor, pairs: Any) -> Tensor:
    return instep.permute(value, pairs)


@torch.no_grad()
def collective_broadcast(
    tensors: list[Tensor], root_ordinal: int = 0, groups: Groups = None, pin_layout: bool = True
) -> None:
    group = own_group(groups)
    if spmd.is_on() and root_ordinal == 0:
        return
    if root_ordinal not in group:
        raise ValueError(f"root_ordinal {root_ordinal} is not in this replica's group, {group}.")
    if tensors:
        _deliver(instep.broadcast(tensors, group.index(root_ordinal), group), tensors)


def broadcast_master_param(model: torch.nn.Module) -> None:
    state = [*model.parameters(), *model.buffers()]
    for device in dict.fromkeys(tensor.device for tensor in state):
        collective_broadcast([tensor for tensor in state if tensor.device == device])
    sync()


def xla_rendezvous(
    payload: bytes = b"", ordinals: Sequence[int] | None = None, tag: str | None = None
) -> list[bytes]:
    if not isinstance(payload, bytes):
        raise TypeError(f"payload must be bytes, not {type(payload).__name__}.")
    sync()
    return gather_objects(payload, ordinals or None)


def rendezvous(tag: str, payload: bytes = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    """Waits for the other replicas, and returns each one's payload."""
    return xla_rendezvous(payload, replicas, tag)


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    """`reduce_fn` of the list of every replica's `data`, on the CPU."""
    sync()
    return reduce_fn(gather_objects(_maybe_convert_to_cpu(data)))


def do_on_ordinals(target: Callable[..., Any], data: Any = (), ordinals: Any = (0,)) -> Any:
    is_chosen = runtime.global_ordinal() in ordinals
    data = _maybe_convert_to_cpu(data, convert=is_chosen)
    result = target(*data) if is_chosen else None
    rendezvous("do_on_ordinals")
    return result

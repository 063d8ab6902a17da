"""The public collectives.

Each takes a tensor or a list of tensors, and returns the same. `group` is an axis of a mesh, a list
of ordinals or a process group; None is every replica. Ranks are places in the group.
"""

import operator
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from instep._base.native import core
from instep._base.pickling import pack, unpack
from instep._runtime import job, rehearsal
from instep._runtime.mesh import Group

GroupLike = Group | Sequence[int] | dist.ProcessGroup | None
Tensors = TypeVar("Tensors", Tensor, list[Tensor])
T = TypeVar("T")

_LENGTH_BYTES = 8
_FIRST_PART_BYTES = 2048


def all_reduce(x: Tensors, op: str = "sum", group: GroupLike = None) -> Tensors:
    """Combines all ranks' `x` by "sum", "mean", "product", "min", "max", "and", "or" or "xor"."""
    return _call(core.all_reduce, x, group, _op_name(op))


def all_gather(x: Tensors, dim: int = 0, group: GroupLike = None) -> Tensors:
    """Concatenates all ranks' `x` along `dim`. Scalars become a vector."""
    return _call(core.all_gather, x, group, _checked(dim, int, "dim"))


def reduce_scatter(x: Tensors, dim: int = 0, op: str = "sum", group: GroupLike = None) -> Tensors:
    """Combines all ranks' `x`, and gives each rank its equal part along `dim`."""
    return _call(core.reduce_scatter, x, group, _checked(dim, int, "dim"), _op_name(op))


def all_to_all(x: Tensors, split_dim: int, concat_dim: int, group: GroupLike = None) -> Tensors:
    """Sends part r along `split_dim` to rank r, and joins what arrives along `concat_dim`."""
    dims = _checked(split_dim, int, "split_dim"), _checked(concat_dim, int, "concat_dim")
    return _call(core.all_to_all, x, group, *dims)


def broadcast(x: Tensors, source: int = 0, group: GroupLike = None) -> Tensors:
    """Gives every rank the `x` of the rank `source`."""
    return _call(core.broadcast, x, group, _checked(source, int, "source"))


def permute(x: Tensors, pairs: Iterable[tuple[int, int]], group: GroupLike = None) -> Tensors:
    """Sends `x` along each (source, target) pair of ranks. A rank that is no target gets zeros."""
    return _call(core.permute, x, group, [(source, target) for source, target in pairs])


def global_mean(total: Tensor, count: Tensor | float, group: GroupLike = None) -> Tensor:
    """The sum of all ranks' `total` over the sum of their `count`.

    As a loss under `parallelize`, it gives the gradient of the whole batch's mean, however unevenly
    the replicas hold its tokens.
    """
    total = _checked(total, Tensor, "total")
    return core.global_mean(total, torch.as_tensor(count), ordinals_of(group))


def barrier(group: GroupLike = None) -> None:
    """Returns once every member has called it."""
    core.barrier(ordinals_of(group))


def gather_objects(value: T, group: GroupLike = None) -> list[T]:
    """Every rank's `value`, by rank. It goes through the host, and waits for the device."""
    sent = _with_length(pickle.dumps(value))
    rows = _in_two_parts(sent, lambda x: all_gather(x[None], group=group))
    return [pickle.loads(row) for row in rows]


def broadcast_object(value: T, source: int = 0, group: GroupLike = None) -> T:
    """The `value` of the rank `source`, likewise."""
    ordinals = ordinals_of(group) or range(job.world_size())
    if len(ordinals) == 1:
        return value
    is_source = ordinals[source] == job.ordinal()
    # In a rehearsal, any member may stand in for the source.
    sent = _with_length(pack(value, "xla") if is_source or rehearsal.director else b"")
    [received] = _in_two_parts(sent, lambda x: broadcast(x[None], source, group))
    return value if is_source else unpack(received)


def _with_length(data: bytes) -> bytes:
    return len(data).to_bytes(_LENGTH_BYTES) + data


def _in_two_parts(sent: bytes, exchange: Callable[[Tensor], Tensor]) -> list[bytes]:
    """All need one size. The first part says it, and is all that most objects need."""

    def rows_of(start: int, end: int) -> list[bytes]:
        part = bytearray(sent[start:end].ljust(end - start, b"\0"))
        return [x.numpy().tobytes() for x in exchange(torch.frombuffer(part, dtype=torch.uint8))]

    rows = rows_of(0, _FIRST_PART_BYTES)
    ends = [_LENGTH_BYTES + int.from_bytes(row[:_LENGTH_BYTES]) for row in rows]
    if max(ends) > _FIRST_PART_BYTES:
        rows = list(map(operator.add, rows, rows_of(_FIRST_PART_BYTES, max(ends))))
    return [row[_LENGTH_BYTES:end] for row, end in zip(rows, ends, strict=True)]


def ordinals_of(group: GroupLike) -> Sequence[int]:
    """The core takes an empty list for every replica."""
    job.ensure_joined()
    if group is None:
        return ()
    if isinstance(group, Group):
        return group.ordinals
    if isinstance(group, dist.ProcessGroup):
        return dist.get_process_group_ranks(group)
    if isinstance(group, Sequence) and group and all(isinstance(each, int) for each in group):
        return list(group)
    raise TypeError(f'group must be like mesh["data"], a list of ordinals or None, not {group!r}.')


def _checked(value: Any, kind: type[T], name: str) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be of type {kind.__name__}, not {value!r}.")
    return value


def _op_name(op: Any) -> str:
    if not isinstance(op, str):
        raise TypeError(f'op must be a name, such as "sum" or "max", not {op!r}.')
    return op


def _call(op: Callable[..., list[Tensor]], x: Tensors, group: GroupLike, *args: Any) -> Tensors:
    if isinstance(x, Tensor):
        return op((_whole(x),), *args, ordinals_of(group))[0]
    if not isinstance(x, list | tuple) or not all(isinstance(each, Tensor) for each in x):
        raise TypeError(f"A collective takes a tensor or a list of tensors, not {x!r:.80}.")
    return op(list(map(_whole, x)), *args, ordinals_of(group))


def _whole(x: Any) -> Any:
    """C++ would see only the part of a shard or a DTensor."""
    return x.full_tensor() if hasattr(type(x), "full_tensor") else x

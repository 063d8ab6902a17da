"""What replaces the functions that would look behind a shard, at the part that it holds."""

import contextlib
import io
import pickle
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_any_only, tree_map_only

from instep._sharding.shard import NOT_FOR_A_FILE, Shard, View, laid_out_like, local_of
from instep._sharding.whole import refuse_transforms
from instep._step.local_step import stepping_locally


class _ShardFoundError(Exception):
    pass


class _Searcher(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, Shard):
            raise _ShardFoundError
        return 0 if isinstance(value, Tensor) else None


def refuse_before_writing(original: Any, *args: Any, **kwargs: Any) -> Any:
    saved = args[0] if args else kwargs.get("obj", kwargs.get("tensors"))
    if Shard.is_in_use and _holds_a_shard(saved):
        raise TypeError(NOT_FOR_A_FILE)
    return original(*args, **kwargs)


def _holds_a_shard(value: Any) -> bool:
    with contextlib.suppress(Exception):  # The save itself reports what cannot be pickled.
        try:
            _Searcher(io.BytesIO()).dump(value)
        except _ShardFoundError:
            return True
    return False


def ask_of_part(original: Any, tensor: Tensor) -> Any:
    return original(local_of(tensor) if isinstance(tensor, Shard) else tensor)


def stage_part(original: Any, stager: Any, x: Tensor, memo: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, Shard):
        return original(stager, x, memo, *args, **kwargs)
    memo[id(x)] = laid_out_like(local_of(x).to("cpu", copy=True), x)
    return memo[id(x)]


def refuse_to_wrap(original: Any, *args: Any, **kwargs: Any) -> Any:
    if Shard.is_in_use and tree_any_only(Shard, lambda _: True, args):
        refuse_transforms()
    return original(*args, **kwargs)


def gather_when_asked(original: Any, state: dict[str, Any], info: Any) -> Any:
    if info.full_state_dict:
        # Each goes to the CPU before the next is gathered.
        state = tree_map_only(Shard, Shard.cpu if info.cpu_offload else Shard.full_tensor, state)
    return original(state, info)


def keep_dynamo_away(dynamo: ModuleType) -> None:
    """It would make a fake tensor of the part, and give it the shape of the whole."""
    dynamo.config.nontraceable_tensor_subclasses |= {Shard, View}


def hook_local_step(original: Any, step: Any) -> Any:
    return original(stepping_locally(step))

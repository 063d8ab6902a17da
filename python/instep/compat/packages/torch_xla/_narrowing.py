"""XLA_USE_BF16 and its kin: float32 tensors on the device hold 16-bit values."""

import os
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from .utils.utils import check_env_flag

_WIDE = "xla", torch.float32
_VARIABLES = {
    "XLA_USE_BF16": torch.bfloat16,
    "XLA_DOWNCAST_BF16": torch.bfloat16,
    "XLA_USE_F16": torch.float16,
}


def follow_environment() -> None:
    """Scripts and Lightning set the variables as they run, so the usual calls look again."""
    modes: list[Any] = _get_current_dispatch_mode_stack()
    if _narrow_dtype() is None:
        if modes and type(modes[-1]) is _Rounding:
            modes[-1].__exit__(None, None, None)  # type: ignore[no-untyped-call]
            modes[-1].hook.remove()
    elif not modes:
        _Rounding().__enter__()  # type: ignore[no-untyped-call]


def _narrow_dtype() -> torch.dtype | None:
    chosen = (
        dtype for name, dtype in _VARIABLES.items() if name in os.environ and check_env_flag(name)
    )
    return next(chosen, None)


class _Rounding(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counts = WeakIdKeyDictionary()
        self.hook = register_optimizer_step_pre_hook(self._spare_counts)

    def _spare_counts(self, optimizer: Optimizer, *_hook_arguments: Any) -> None:
        """Fused optimizers count steps in float32 on the device, where 257 would round to 256."""
        for state in optimizer.state.values():
            if isinstance(state, dict) and _is_wide(state.get("step")):
                self._counts[state["step"]] = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        dtype = _narrow_dtype()
        if dtype is None or func.is_view or torch.Tag.inplace_view in func.tags:
            return result
        if not func._schema.is_mutable:
            return tree_map_only(_is_wide, lambda x: x.to(dtype).float(), result)
        for place, argument in enumerate(func._schema.arguments):
            if argument.is_write:
                given = args[place] if place < len(args) else (kwargs or {}).get(argument.name)
                for written in filter(_is_wide, tree_leaves(given)):
                    if written not in self._counts:
                        written.copy_(written.to(dtype))
        return result


def _is_wide(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.device.type, value.dtype) == _WIDE

"""XLA_USE_BF16 and its kin: float32 tensors on the device hold 16-bit values."""

import functools
import os
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from instep._base.native import core

from .utils.utils import check_env_flag

_VARIABLES = {
    "XLA_USE_BF16": torch.bfloat16,
    "XLA_DOWNCAST_BF16": torch.bfloat16,
    "XLA_USE_F16": torch.float16,
}


def follow_environment() -> None:
    """Scripts and Lightning set the variables as they run, so the usual calls look again."""
    chosen = (
        dtype for name, dtype in _VARIABLES.items() if name in os.environ and check_env_flag(name)
    )
    dtype = next(chosen, torch.float32)
    core.narrow_floats_to(dtype)
    if dtype != torch.float32:
        _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_spare_counts)


def _spare_counts(optimizer: Optimizer, *_hook_arguments: Any) -> None:
    """Fused optimizers count steps in float32 on the device, where 257 would round to 256."""
    for state in optimizer.state.values():
        count = state.get("step") if isinstance(state, dict) else None
        if isinstance(count, torch.Tensor) and count.device.type == "xla":
            core.keep_exact(count)

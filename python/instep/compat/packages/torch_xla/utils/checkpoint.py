"""Activation checkpointing. PyTorch's own works on this device."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint


def checkpoint(
    function: Callable[..., Any], *args: Any, use_reentrant: bool = True, **kwargs: Any
) -> Any:
    # The other kind gives the same gradients, and also takes keywords and inputs that need none.
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)

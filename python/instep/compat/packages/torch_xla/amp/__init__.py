"""Mixed precision."""

from typing import Any

import torch

from instep._base.native import core

from . import syncfree

__all__ = ["GradScaler", "autocast", "syncfree"]


class autocast(torch.autocast):  # noqa: N801
    def __init__(
        self,
        device: Any,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        cache_enabled: bool = True,
    ) -> None:
        # For the whole process, since a checkpoint computes again under PyTorch's own autocast.
        core.autocast_as_torch_xla()
        super().__init__(torch.device(device).type, dtype or torch.bfloat16, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    def __init__(self, *args: Any, use_zero_grad: bool = False, **kwargs: Any) -> None:
        super().__init__("xla", *args, **kwargs)

"""Optimizers whose `step` takes `found_inf`, and does nothing if that is set."""

from collections.abc import Callable
from typing import Any

import torch


class _Skipping(torch.optim.Optimizer):
    def step(self, closure: Callable[[], Any] | None = None, found_inf: Any = None) -> Any:
        if found_inf is None or not found_inf.item():
            return super().step(closure)
        return torch.enable_grad()(closure)() if closure else None


class SGD(_Skipping, torch.optim.SGD):
    pass


class Adam(_Skipping, torch.optim.Adam):
    pass


class AdamW(_Skipping, torch.optim.AdamW):
    pass

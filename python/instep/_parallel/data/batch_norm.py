"""Batch norm over the samples of all replicas."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from instep._base.native import core
from instep._runtime.mesh import Group


def synchronize_batch_norms(model: nn.Module, group: Group) -> None:
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.forward = functools.partial(_forward, module, group)  # type: ignore[method-assign]


def _forward(module: _BatchNorm, group: Group, *args: Any, **kwargs: Any) -> Any:
    """Runs the module's own forward, which subclasses extend, with the one op swapped."""
    forward = type(module).forward
    if forward is nn.SyncBatchNorm.forward:
        forward = _BatchNorm.forward  # That one knows a fixed list of devices.
    # Evaluation stays local even without running statistics, so that one replica can do it alone.
    if not module.training:
        return forward(module, *args, **kwargs)
    with WholeBatch(group):
        return forward(module, *args, **kwargs)


class WholeBatch(torch.overrides.TorchFunctionMode):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group = group

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.batch_norm and kwargs["training"] and args[0].is_xla:
            return self._batch_norm(*args, **kwargs)
        return func(*args, **(kwargs or {}))

    def _batch_norm(
        self, x: Tensor, mean: Tensor | None, variance: Tensor | None, **options: Any
    ) -> Tensor:
        weight, bias = options["weight"], options["bias"]
        return core.batch_norm(
            x,
            weight,
            bias,
            mean,
            variance,
            options["momentum"],
            options["eps"],
            self._group.ordinals,
        )

"""The strategy, as Fabric calls it."""

import contextlib
from typing import Any

from lightning.fabric.strategies.parallel import ParallelStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from torch import nn
from torch.optim import Optimizer

import instep
from instep._parallel.data.reducer import reductions_of
from instep.lightning import _whole_state
from instep.lightning._precision import for_xla
from instep.lightning._replicas import Replicas


class SyncControl(_BackwardSyncControl):
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> Any:
        return instep.no_sync(module) if enabled else contextlib.nullcontext()


class ForFabric(Replicas, ParallelStrategy):
    @property
    def precision(self) -> Any:
        return super().precision

    @precision.setter
    def precision(self, plugin: Any) -> None:
        self._precision = for_xla(plugin)

    def module_to_device(self, module: nn.Module) -> None:
        module.to(self.root_device)

    def setup_module(self, module: nn.Module) -> nn.Module:
        self._spread(module, self.shard)
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        # One that was made or loaded before its model was spread holds whole state, on the CPU.
        optimizer = _whole_state.accept_whole_state(optimizer)
        if optimizer.state:
            optimizer.load_state_dict(optimizer.state_dict())
        return optimizer

    def clip_gradients_norm(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for reduction in reductions_of(module.parameters()):
            reduction.reduce()  # In case every backward pass was under `no_backward_sync`.
        return super().clip_gradients_norm(module, *args, **kwargs)

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return instep.full_state_dict(module)

    def load_module_state_dict(
        self, module: nn.Module, state_dict: Any, strict: bool = True
    ) -> None:
        module.load_state_dict(_whole_state.cut_weights(module, state_dict), strict=strict)

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return _whole_state.optimizer_state(optimizer)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        checkpoint = self._convert_stateful_objects_in_state(state, filter or {})
        self._write(checkpoint, path, storage_options)

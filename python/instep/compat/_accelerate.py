"""Gives Accelerate's replicas, and so those of Transformers' Trainer, equal first weights.

On other devices it leaves that to DistributedDataParallel. On XLA nothing does it.
"""

import functools
from types import ModuleType
from typing import Any

from torch import nn

from instep._comparison import equalize
from instep._imports import after_import
from instep._layout import layout_of
from instep._mesh import everyone
from instep._reducer import reductions_of


def install() -> None:
    after_import("accelerate.accelerator", _equalize_when_prepared)


def _equalize_when_prepared(module: ModuleType) -> None:
    prepare_model = module.Accelerator.prepare_model

    @functools.wraps(prepare_model)
    def prepare_and_equalize(
        accelerator: Any,
        model: nn.Module,
        device_placement: Any = None,
        evaluation_mode: bool = False,
    ) -> Any:
        prepared = prepare_model(accelerator, model, device_placement, evaluation_mode)
        parameters = list(prepared.parameters())
        is_replicated = accelerator.distributed_type == "XLA" and accelerator.num_processes > 1
        is_trained = not evaluation_mode and any(each.requires_grad for each in parameters)
        is_parallel = reductions_of(parameters) or any(map(layout_of, parameters))
        if is_replicated and is_trained and not is_parallel:
            equalize(prepared, everyone())
        return prepared

    module.Accelerator.prepare_model = prepare_and_equalize

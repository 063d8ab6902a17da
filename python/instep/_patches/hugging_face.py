"""What replaces the functions of Accelerate, and of the package that gives Transformers kernels."""

import functools
from typing import Any

import torch
from torch import nn

from instep._parallel.data.reducer import reductions_of
from instep._parallel.parallelize import no_sync, parallelize
from instep._runtime.mesh import Mesh, everyone
from instep._sharding.comparison import equalize
from instep._sharding.layout import layout_of


def admit_xla(original: Any, *args: Any, **kwargs: Any) -> Any:
    """It checks only a device that is given by name. With no kernels for it, layers stay plain."""
    if kwargs.get("device") == "xla":
        kwargs["device"] = torch.device("xla")
    return original(*args, **kwargs)


def know_no_platform(original: Any, check_is_tpu: bool = False, check_is_gpu: bool = False) -> bool:
    """It then opens autocast("xla") everywhere, so a chip gets the numbers that the CPU does."""
    return not (check_is_tpu or check_is_gpu) and bool(original())


def prepare_in_parallel(
    original: Any,
    accelerator: Any,
    model: nn.Module,
    device_placement: Any = None,
    evaluation_mode: bool = False,
) -> Any:
    prepared = original(accelerator, model, device_placement, evaluation_mode)
    if accelerator.distributed_type != "XLA" or accelerator.num_processes == 1 or evaluation_mode:
        return prepared
    parameters = list(prepared.parameters())
    if not any(each.requires_grad for each in parameters) or any(map(layout_of, parameters)):
        return prepared
    if reductions_of(parameters) or any(each.device.type != "xla" for each in parameters):
        equalize(prepared, everyone())
    else:
        parallelize(prepared, Mesh(data=accelerator.num_processes))
        prepared.no_sync = functools.partial(no_sync, prepared)  # Its `accumulate` looks for this.
    return prepared

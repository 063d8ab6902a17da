"""What replaces PyTorch's functions, for the device and for training on several replicas."""

import contextlib
import multiprocessing
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from instep._base.native import core
from instep._base.optimizers import parameters_of
from instep._parallel import gradients, models
from instep._parallel.tensor import layers
from instep._runtime import device_module, job, rehearsal
from instep._sharding.layout import locally
from instep._sharding.shard import Shard, drawing_alike
from instep._step.training import training_of


def seed_xla_too(original: Any, seed: int) -> None:
    original(seed)
    device_module.manual_seed(seed)
    if job.is_thread_replica() and job.world_size() > 1:
        warnings.warn(
            "Replicas that are threads share the CPU's generator, so what they draw on the CPU "
            "differs from run to run. Draw on instep.device(), or pass a torch.Generator.",
            stacklevel=5,
        )


def add_xla(original: Any) -> list[str]:
    return [*original(), "xla"]


def adam_in_one_pass(original: Any, *tensors: Any, **options: Any) -> None:
    weights, grads, means, squares, _, counts = tensors
    numbers = {name: options[name] for name in ("lr", "beta1", "beta2", "weight_decay", "eps")}
    if (
        not weights
        or not weights[0].is_xla
        or any(options[name] for name in ("amsgrad", "capturable", "differentiable"))
        or any(options[name] is not None for name in ("grad_scale", "found_inf"))
        or any(isinstance(number, Tensor) for number in numbers.values())
        or torch.compiler.is_compiling()
        or not core.suit_fused_adam(weights, grads, means, squares, counts)
    ):
        original(*tensors, **options)
        return
    torch._foreach_add_(counts, 1)
    fused = torch._fused_adamw_ if options["decoupled_weight_decay"] else torch._fused_adam_
    fused(*tensors, amsgrad=False, maximize=options["maximize"], **numbers)
    # The fused op does not, and a graph that saved the old weights must raise.
    torch.autograd.graph.increment_version(weights + means + squares)


def find_instep_for_openxla(original: Any, compiler_fn: Any) -> Any:
    return original("instep" if compiler_fn == "openxla" else compiler_fn)


def outlast_sigterm(original: Any) -> None:
    original()
    if (parent := multiprocessing.parent_process()) and parent.pid:
        core.heed_sigterm_only_from(parent.pid)


def rejoin_copy(original: Any, module: nn.Module, state: dict[str, Any]) -> None:
    original(module, state)
    layers.restore_shards(module)
    models.rejoin(module)


def adopt_parameters(original: Any, optimizer: Optimizer, param_group: dict[str, Any]) -> None:
    original(optimizer, param_group)
    if rehearsal.director:
        rehearsal.director.note_optimizer()
    if not core.is_started():
        return
    if models.spreads():
        training_of(optimizer).adopt()
    if any(each.is_xla for each in optimizer.param_groups[-1]["params"]):
        core.sync(False)  # Weights that are drawn on the device outlive a step that is refused.


def initialize_alike(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_common = isinstance(tensor, Shard) or (
        type(tensor) in (Tensor, nn.Parameter) and core.is_replicated(tensor)
    )
    with drawing_alike() if is_common else contextlib.nullcontext():
        return original(tensor, *args, **kwargs)


def norm_of_whole(
    original: Any,
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:
    tensors = _listed(tensors)
    norm = gradients.norm_of_shards(tensors, float(norm_type))
    if norm is None:
        return original(tensors, norm_type, error_if_nonfinite, foreach)
    return original(norm, 1, error_if_nonfinite)


def clamp_averages(
    original: Any, parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any
) -> None:
    parameters = _listed(parameters)
    gradients.average_if_set_by_hand(parameters)
    original(parameters, *args, **kwargs)


def unscale_together(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = parameters_of(optimizer)
    gradients.average_if_set_by_hand(parameters)
    with locally():
        overflows = original(scaler, optimizer, *args, **kwargs)
    gradients.agree_on_overflow(parameters, overflows.values())
    return overflows


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)

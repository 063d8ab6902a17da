"""What replaces the methods of Accelerate's `Accelerator`."""

import functools
import inspect
import os
from typing import Any

from torch import nn

from instep._base.native import core
from instep._checkpoint import full_state_dict
from instep._parallel.data.marked_state import shard_over_all_devices
from instep._parallel.data.reducer import reductions_of
from instep._parallel.data.sharded_state import states_of
from instep._parallel.models import spreads_of
from instep._parallel.parallelize import clip_grad_norm_, no_sync, parallelize
from instep._patches.trainers import counting, fsdp
from instep._runtime import job, spmd
from instep._runtime.mesh import Mesh, everyone
from instep._sharding.comparison import equalize
from instep._sharding.layout import layout_of
from instep._sharding.shard import Shard


def know_no_platform(original: Any, check_is_tpu: bool = False, check_is_gpu: bool = False) -> bool:
    """It then opens autocast("xla") everywhere, so a chip gets the numbers that the CPU does."""
    return not (check_is_tpu or check_is_gpu) and bool(original())


def _uses_fsdp() -> bool:
    """`accelerate launch` sets it, and so does an `Accelerator` that is given the plugin."""
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def keep_fsdp_plugin(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    from accelerate import FullyShardedDataParallelPlugin

    original(accelerator, *args, **kwargs)
    counting.forget_dropped_models()
    if accelerator.distributed_type == "XLA" and _uses_fsdp():
        given = inspect.signature(original).bind(accelerator, *args, **kwargs).arguments
        plugin = given.get("fsdp_plugin") or FullyShardedDataParallelPlugin()
        accelerator._instep_fsdp = fsdp.of_plugin(plugin)


def prepare_for_models(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if accelerator.distributed_type == "XLA":
        counting.follow_models(accelerator, args)
    return original(accelerator, *args, **kwargs)


def deal_alike_to_peers(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    loader = original(accelerator, *args, **kwargs)
    if accelerator.distributed_type != "XLA":
        return loader
    counting.note_count(loader)
    inner: Any = getattr(loader, "dataloader", None)
    generator = getattr(inner, "generator", None)
    if counting.has_peers() and generator and inner.synchronized_generator is None:
        inner.synchronized_generator = generator
        loader._rng_types = [*loader._rng_types, "generator"]
    return loader


def prepare_in_parallel(
    original: Any,
    accelerator: Any,
    model: nn.Module,
    device_placement: Any = None,
    evaluation_mode: bool = False,
) -> Any:
    if accelerator.distributed_type != "XLA":
        return original(accelerator, model, device_placement, evaluation_mode)
    counting.follow_models(accelerator, [model])
    prepared = original(accelerator, model, device_placement, evaluation_mode)
    settings = vars(accelerator).get("_instep_fsdp")
    if spmd.is_on() and settings and settings.shard:
        shard_over_all_devices(prepared)
    if evaluation_mode:
        return prepared
    if job.world_size() > 1 and not spmd.is_on():
        _spread(prepared, settings.shard if settings else None)
    if settings and not vars(prepared).get("_instep_has_fsdp_settings"):
        settings.apply_around_calls(prepared)
        prepared._instep_has_fsdp_settings = True
    # Accelerate looks for these on a model.
    if spreads_of(prepared.parameters()) and not hasattr(prepared, "no_sync"):
        prepared.no_sync = functools.partial(no_sync, prepared)
    if _uses_fsdp() and not hasattr(prepared, "clip_grad_norm_"):
        prepared.clip_grad_norm_ = functools.partial(_clip, prepared)
    return prepared


def _clip(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Any:
    return clip_grad_norm_(model.parameters(), max_norm, norm_type)


def _spread(model: nn.Module, shard: str | None) -> None:
    parameters = list(model.parameters())
    if not any(each.requires_grad for each in parameters):
        return
    if shard and spreads_of(parameters) and reductions_of(parameters) and not states_of(parameters):
        raise ValueError(
            "FSDP is asked for, but this model is already parallel and its state is not sharded. "
            f'Pass shard="{shard}" to instep.parallelize, or drop the FSDP settings.'
        )
    if any(map(layout_of, parameters)):
        return
    if reductions_of(parameters) or any(each.device.type != "xla" for each in parameters):
        equalize(model, everyone())
    elif not spreads_of(parameters):
        # Beside a split model, peers repeat each other's work, which leaves the mean as it is.
        group = counting.data_group()
        parallelize(model, Mesh(data=job.world_size()), shard=shard)
        counting.take_as_plain(model, group)
        core.set_random_stream(group.rank)


def clip_mean_of_all(original: Any, *args: Any, **kwargs: Any) -> Any:
    with counting.counting_all():
        return original(*args, **kwargs)


def give_whole_state(original: Any, accelerator: Any, model: nn.Module, unwrap: bool = True) -> Any:
    if not any(isinstance(each, Shard) for each in model.parameters()):
        return original(accelerator, model, unwrap)
    return full_state_dict(accelerator.unwrap_model(model) if unwrap else model)

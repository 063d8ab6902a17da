"""Registers the backend "xla" with torch.distributed."""

from typing import Any

import torch.distributed as dist

from instep._base.native import core
from instep._runtime import job


def install() -> None:
    dist.Backend.register_backend("xla", _create, extended_api=True, devices=["cpu", "xla"])


def ensure_default_group() -> None:
    """Every replica calls it. A script that no launcher started is a job of one."""
    if dist.is_initialized():
        return
    if job.world_size() == 1:
        dist.init_process_group("xla", store=dist.HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group("xla")


def _create(options: Any, _backend_options: Any) -> Any:
    if job.is_thread_replica():
        raise RuntimeError(
            "torch.distributed has one rank for a whole process, so replicas that are threads "
            "cannot use it. Call instep's own collectives, or launch without threads=True."
        )
    ordinals = list(options.global_ranks_in_group)
    if not ordinals:
        if not core.has_joined():
            job.join(options.store, options.group_rank, options.group_size)
        if (options.group_rank, options.group_size) != (job.ordinal(), job.world_size()):
            raise ValueError(
                f"init_process_group was given rank {options.group_rank} of {options.group_size}, "
                f"but this is replica {job.ordinal()} of {job.world_size()}. Leave both out."
            )
    return core.make_backend(ordinals)

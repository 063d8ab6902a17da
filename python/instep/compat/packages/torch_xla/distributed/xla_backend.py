"""Adds init_method="xla://". The backend "xla" itself comes with Instep."""

from typing import Any

import torch.distributed as dist

from instep._runtime import job


def _meet(url: str, **options: Any) -> Any:
    if job.world_size() == 1:
        return iter([(dist.HashStore(), 0, 1)])
    return dist.rendezvous("env://", **options)


dist.register_rendezvous_handler("xla", _meet)

# What `isinstance(torch.distributed.group.WORLD, ...)` is tested against.
ProcessGroupXla = dist.ProcessGroup

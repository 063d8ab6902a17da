"""Arranges the replicas as data x pipeline x context x model, with a process group along each."""

from typing import Any

import torch.distributed as dist

from instep._base.native import core
from instep._runtime import job
from instep._runtime.mesh import Group, Mesh

_axes: dict[str, tuple[Group, dist.ProcessGroup]] = {}


def initialize_model_parallel(
    model_parallel_size_: int,
    pipeline_length: int = 1,
    context_parallel_size: int = 1,
    *,
    model_parallel_backend: str | None = None,  # noqa: ARG001
    pipeline_backend: str | None = None,  # noqa: ARG001
    cp_backend: str | None = None,  # noqa: ARG001
    ddp_backend: str | None = None,  # noqa: ARG001
    timeout: Any = None,  # noqa: ARG001
) -> None:
    """Every group has the backend "xla", which takes tensors on the device and on the CPU."""
    if _axes:
        raise RuntimeError("Model parallelism is initialized. Call destroy_model_parallel first.")
    _meet()
    replicas = job.world_size()
    model = min(model_parallel_size_, replicas)
    copy = model * pipeline_length * context_parallel_size
    if copy < 1 or replicas % copy:
        raise ValueError(
            f"One copy of the model takes {copy} replicas, which does not divide the job's "
            f"{replicas}. Start a multiple of that many."
        )
    mesh = Mesh(
        data=replicas // copy, pipeline=pipeline_length, context=context_parallel_size, model=model
    )
    for axis in mesh.axes:
        own, _ = dist.new_subgroups_by_enumeration(mesh.groups_along(axis), backend="xla")
        _axes[axis] = mesh[axis], own


def _meet() -> None:
    if not dist.is_initialized():
        alone: Any = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group("xla", **(alone if job.world_size() == 1 else {}))
    elif not core.has_joined():  # The script has started its own processes, with another backend.
        job.join(dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size())


def destroy_model_parallel() -> None:
    _axes.clear()


def model_parallel_is_initialized() -> bool:
    return bool(_axes)


def _axis(name: str) -> tuple[Group, dist.ProcessGroup]:
    if not _axes:
        raise RuntimeError("Call initialize_model_parallel first.")
    return _axes[name]


def model_group() -> Group:
    return _axis("model")[0]


def get_model_parallel_group() -> dist.ProcessGroup:
    return _axis("model")[1]


def get_model_parallel_rank() -> int:
    return _axis("model")[0].rank


def get_model_parallel_world_size() -> int:
    return _axis("model")[0].size


def get_model_parallel_src_rank() -> int:
    return _axis("model")[0].ordinals[0]


def get_data_parallel_group() -> dist.ProcessGroup:
    return _axis("data")[1]


def get_data_parallel_rank() -> int:
    return _axis("data")[0].rank


def get_data_parallel_world_size() -> int:
    return _axis("data")[0].size


def get_data_parallel_ranks() -> list[int]:
    return list(_axis("data")[0].ordinals)


def get_context_parallel_group() -> dist.ProcessGroup:
    return _axis("context")[1]


def get_context_parallel_rank() -> int:
    return _axis("context")[0].rank


def get_context_parallel_world_size() -> int:
    return _axis("context")[0].size


def get_context_parallel_ranks() -> list[int]:
    return list(_axis("context")[0].ordinals)


def get_pipeline_parallel_group() -> dist.ProcessGroup:
    return _axis("pipeline")[1]


def get_pipeline_parallel_ranks() -> list[int]:
    return list(_axis("pipeline")[0].ordinals)

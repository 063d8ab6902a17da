"""Questions about the job. None of them starts the device."""

import os
from typing import Any

from instep._base.native import core
from instep._launch import spawning
from instep._runtime import job, platforms, spmd

from . import _missing


def device_type() -> str:
    return platforms.current_name().upper()


def set_device_type(pjrt_device: str) -> None:
    if pjrt_device.upper() == device_type():
        return
    platforms.choose(pjrt_device)
    if core.is_started() or platforms.is_settled():
        raise RuntimeError(
            f"This job already runs on {device_type()}. Choose with `instep run --platform`, or "
            "with PJRT_DEVICE before the first use of the device."
        )
    os.environ["PJRT_DEVICE"] = pjrt_device


def using_pjrt() -> bool:
    return True


def is_bf16_supported() -> bool:
    return True


def world_size() -> int:
    """In SPMD mode all hosts run one program on the same whole tensors, so they are one replica."""
    return 1 if is_spmd() else spawning.count_replicas()


def global_ordinal() -> int:
    return 0 if is_spmd() else job.ordinal()


def local_ordinal() -> int:
    return job.local_ordinal()


def host_index() -> int:
    return job.host_index()


def local_process_count() -> int:
    return job.local_size()


def local_device_count() -> int:
    return 1 if is_spmd() else spawning.granted_replicas() or 1


def global_device_count() -> int:
    """Before a spawn, as many as it will start."""
    return max(world_size(), local_device_count())


def addressable_device_count() -> int:
    return 1


def process_index() -> int:
    return job.ordinal()


def process_count() -> int:
    return job.world_size()


def global_runtime_device_count() -> int:
    return spmd.device_count() or global_device_count()


def addressable_runtime_device_count() -> int:
    return len(spmd.local_devices()) if is_spmd() else 1


def runtime_device_attributes(device: str) -> dict[str, Any]:
    return {}


def global_runtime_device_attributes() -> list[dict[str, Any]]:
    return [{"name": f"{device_type()}:{x}"} for x in range(global_runtime_device_count())]


def get_master_ip() -> str:
    return os.environ.get("MASTER_ADDR", "127.0.0.1")


def is_spmd() -> bool:
    return spmd.is_on()


is_spmd._dynamo_marked_constant = True  # type: ignore[attr-defined]


def use_spmd(auto: bool | None = False) -> None:
    if auto:
        raise _missing.refusal(
            "Automatic sharding",
            "Mark the batch and the large weights, or use SpmdFullyShardedDataParallel.",
        )
    spawning.use_spmd()


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    """Replicas may share a folder and all write to it, so `readonly` has nothing to protect."""
    if core.is_started():
        raise RuntimeError("initialize_cache must come before the first use of the device.")
    os.environ["INSTEP_CACHE"] = os.fspath(path)


def get_num_cached_compilation_graph() -> int:
    return int(job.metrics()["compilations"]) if core.is_started() else 0

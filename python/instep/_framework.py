"""Tells the parts of PyTorch that are written in Python, and libraries on it, about the device."""

import warnings
from typing import Any

import torch

from instep import _device_module, _hub_kernels, _job
from instep._native import core


def install() -> None:
    torch._register_device_module("xla", _device_module)
    torch.serialization.register_package(31, _tag_storage, _restore_storage)
    _follow_manual_seed()
    _guard_byteswap()
    _hub_kernels.install()


def _tag_storage(storage: Any) -> str | None:
    return "xla" if storage.device.type == "xla" else None


def _restore_storage(storage: Any, location: str) -> Any:
    if location.partition(":")[0] != "xla":
        return None
    as_bytes = torch.empty(0, dtype=torch.uint8).set_(storage)
    return as_bytes.to(f"xla:{core.current_index()}").untyped_storage()


def _guard_byteswap() -> None:
    """It would write through the storage's address, which on the device leads nowhere."""
    byteswap: Any = torch.UntypedStorage.byteswap

    def checked(storage: torch.UntypedStorage, dtype: torch.dtype) -> None:
        if storage.device.type == "xla":
            raise RuntimeError("An xla storage cannot be byteswapped. Do it on the CPU.")
        byteswap(storage, dtype)

    torch.UntypedStorage.byteswap = checked  # type: ignore[method-assign,assignment]


def _follow_manual_seed() -> None:
    """torch.manual_seed knows a fixed list of devices, and one hook for the rest."""
    seed_custom_device = torch.random._seed_custom_device

    def seed_xla_too(seed: int) -> None:
        seed_custom_device(seed)
        _device_module.manual_seed(seed)
        if _job.is_thread_replica() and _job.world_size() > 1:
            warnings.warn(
                "Replicas that are threads share the CPU's generator, so what they draw on the CPU "
                "differs from run to run. Draw on instep.device(), or pass a torch.Generator.",
                stacklevel=4,
            )

    torch.random._seed_custom_device = seed_xla_too

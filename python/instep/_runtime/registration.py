"""Tells PyTorch of the device, through the hooks that it has for one."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from instep._base import user_code
from instep._base.native import core
from instep._runtime import decompositions, device_module, job, process_group


def install() -> None:
    user_code.install()
    core.initialize(job.prepare_platform)
    torch._register_device_module("xla", device_module)
    torch.serialization.register_package(31, _tag_storage, _restore_storage)
    decompositions.install()
    process_group.install()
    _survive_a_late_import()


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _tag_storage(storage: Any) -> str | None:
    return str(storage.device) if storage.device.type == "xla" else None


def _restore_storage(storage: Any, location: str) -> Any:
    """It goes to this replica's device, whichever replica saved it."""
    if location.partition(":")[0] != "xla":
        return None
    return as_bytes(storage).to(f"xla:{core.current_index()}").untyped_storage()


def _survive_a_late_import() -> None:
    """Autograd makes its devices' threads at the first backward pass. If that may have come before
    this import, the device has none, and its backward passes must run on the calling thread."""
    if torch.autograd._get_sequence_nr() > 0:
        torch.autograd.set_multithreading_enabled(False)

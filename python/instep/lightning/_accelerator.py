"""Tells Lightning what `devices=` means."""

from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator

from instep._base.native import core
from instep._launch import spawning
from instep._runtime import job


class InstepAccelerator(Accelerator):
    def setup_device(self, device: torch.device) -> None:
        pass

    def teardown(self) -> None:
        pass

    def get_device_stats(self, device: Any) -> dict[str, Any]:  # noqa: ARG002
        return {
            key: value for key, value in job.metrics().items() if isinstance(value, int | float)
        }

    @staticmethod
    def parse_devices(devices: Any) -> int:
        """The number of replicas on this host. `[k]` is one: this process's own device."""
        if isinstance(devices, list | tuple) and len(devices) == 1:
            return 1
        if isinstance(devices, str) and devices.isdecimal():
            devices = int(devices)
        if devices == -1:
            return InstepAccelerator.auto_device_count()
        if not isinstance(devices, int) or devices < 1:
            raise ValueError(
                f'devices must be "auto", a number of replicas, or [k] for one device in this '
                f"process, not {devices!r}."
            )
        if job.world_size() > 1 and devices not in (1, job.local_size()):
            raise ValueError(
                f"devices is {devices}, but this job was started with {job.local_size()} replicas "
                "on this host. Leave devices out, or start it with plain python."
            )
        return devices

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device("xla", core.current_index())] * devices

    @staticmethod
    def auto_device_count() -> int:
        return spawning.granted_replicas() or 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "instep"

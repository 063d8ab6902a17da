"""Loaders that put batches on the device, and end the step before each.

They start no threads: a step runs in the background while the next batch is loaded and uploaded.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._steps import sync
from ..core._transfer import upload


class PerDeviceLoader:
    def __init__(self, loader: "ParallelLoader", device: torch.device) -> None:
        self._loader, self._device = loader, device
        self._asked = 0

    def __iter__(self) -> "PerDeviceLoader":
        return self

    def __len__(self) -> int:
        return self._loader.per_device_samples()

    def __next__(self) -> Any:
        if self._asked % self._loader.batches_per_execution == 0:
            sync()
        self._asked += 1
        try:
            return upload(next(self._loader._batches), self._device, self._loader._input_sharding)
        except StopIteration:
            sync()
            raise

    next = __next__


class ParallelLoader:
    """One pass over `cpu_loader`."""

    def __init__(
        self,
        cpu_loader: Any,
        devices: Sequence[Any],
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
        input_sharding: Any = None,
    ) -> None:
        if len(devices) != 1:
            raise ValueError(
                f"A replica has one device, not {len(devices)}. Pass [xm.xla_device()]."
            )
        self._source, self._input_sharding = cpu_loader, input_sharding
        self._batches: Iterator[Any] = iter(cpu_loader)
        self.batches_per_execution = batches_per_execution

    def per_device_loader(self, device: Any) -> PerDeviceLoader:
        return PerDeviceLoader(self, torch.device(device))

    def per_device_samples(self) -> int:
        return len(self._source)

    def close(self) -> None:
        self._batches = iter(())


class MpDeviceLoader:
    """Any number of passes over `loader`."""

    def __init__(self, loader: Any, device: Any, **kwargs: Any) -> None:
        # Lightning and Accelerate read these names.
        self._loader, self._device, self._parallel_loader_kwargs = loader, device, kwargs

    def __iter__(self) -> PerDeviceLoader:
        one_pass = ParallelLoader(self._loader, [self._device], **self._parallel_loader_kwargs)
        return one_pass.per_device_loader(self._device)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        """Accelerate asks for the `dataset` when it saves."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

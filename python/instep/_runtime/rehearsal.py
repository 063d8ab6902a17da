"""The points at which `instep check` steps in, in a replica that plays an accelerator."""

import os
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Protocol

import torch.distributed as dist
from torch import Tensor, nn


class Director(Protocol):
    def become_replica(self, work: Callable[[], Any], count: int | None) -> NoReturn:
        """In place of a launch of `count` replicas."""

    def become_only_host(self) -> int:
        """For SPMD mode. It ends all replicas but the first, and returns the slice's size."""

    def new_store(self) -> dist.Store:
        """In place of one that would open a socket."""

    def note_optimizer(self) -> None: ...

    def note_backward(self) -> None: ...

    def note_step(self, optimizer: object, ends_step: bool) -> None:
        """It ends the process after the last one."""

    def could_hold(self, parameters: Iterable[Tensor]) -> bool:
        """If a chip could not, making their optimizer state on the host would only take time."""

    def sharding_for(self, model: nn.Module, shard: str | None) -> str | None:
        """In place of what the script gives `parallelize`, so that another layout can be tried."""

    def play_whole(self, groups: list[list[int]]) -> None:
        """Nobody can stand in for a pipeline's stage. If one is absent, the check starts again."""

    def withhold(self, name: str) -> None:
        """In place of a save."""

    def for_writing(self, path: Any) -> Any:
        """Where a file goes that a library writes from native code."""

    def for_reading(self, path: Any) -> Any:
        """Where such a file went."""

    def loading_of(
        self, model: nn.Module, weights: str | os.PathLike[str] | None
    ) -> Callable[[], None] | None:
        """In place of `pretrained.loading_of`."""


# None outside a check.
director: Director | None = None

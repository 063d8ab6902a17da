"""The points at which `instep check` steps in, in a replica that plays a part of a TPU slice."""

import os
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer


class Director(Protocol):
    def become_replica(self, work: Callable[[], Any], count: int | None) -> NoReturn:
        """In place of a launch of `count` replicas."""

    def count_step(self, optimizers: Iterable[Optimizer]) -> None:
        """It ends the process after the last one."""

    def could_hold(self, parameters: Iterable[Tensor]) -> bool:
        """If a chip could not, making their optimizer state on the host would only take time."""

    def withhold(self, name: str) -> None:
        """In place of a save."""

    def loading_of(
        self, model: nn.Module, weights: str | os.PathLike[str] | None
    ) -> Callable[[], None] | None:
        """In place of `_weights.loading_of`."""


# None outside a check.
director: Director | None = None

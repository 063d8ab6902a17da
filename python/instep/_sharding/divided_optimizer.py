"""What the rest of Instep needs of an optimizer that shards whole parameters on its own."""

import abc
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

# In a parameter's state: this replica's share of it, in the optimizer's precision.
MASTER = "master_weight"


class DividedOptimizer(Optimizer, abc.ABC):
    @abc.abstractmethod
    def share_of(self, parameter: Tensor) -> Tensor:
        """This replica's share, with its layout."""

    @abc.abstractmethod
    def shares_state_dict(self) -> dict[str, Any]:
        """As an ordinary optimizer of the shares would give it, with MASTER where it matters."""

    @abc.abstractmethod
    def load_shares_state_dict(self, state_dict: dict[str, Any]) -> None: ...

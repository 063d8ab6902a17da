"""Planners under which each host writes and reads only the parts that its devices have."""

import collections
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    LoadPlan,
    ReadItem,
    SavePlan,
)
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan

from instep._runtime import job
from instep._sharding.dtensor import from_dtensor
from instep._sharding.shard import Shard

from ._staging import Arrival, host_copy, unwrapped


class SPMDSavePlanner(DefaultSavePlanner):
    def create_local_plan(self) -> SavePlan:
        """It reads the device here, in one order on all hosts, and on no writer's thread."""
        on_device = _on_device(self.state_dict)
        self.state_dict = self.state_dict | {k: host_copy(x) for k, x in on_device.items()}
        return super().create_local_plan()


class SPMDLoadPlanner(DefaultLoadPlanner):
    """It loads in place, and each tensor keeps its mark."""

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        saved = self.metadata.state_dict_metadata
        self._arrivals = {
            k: Arrival(x) for k, x in _on_device(self.state_dict).items() if k in saved
        }
        self.state_dict = self.state_dict | {k: x.buffer for k, x in self._arrivals.items()}
        strict = not self.allow_partial_load
        plan = create_default_local_load_plan(self.state_dict, self.metadata, strict)
        self._unread = collections.Counter(item.dest_index.fqn for item in plan.items)
        return plan

    def finish_plan(self, new_plan: LoadPlan) -> LoadPlan:
        self._land_complete()  # This host may have nothing to read.
        return new_plan

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        self._unread[read_item.dest_index.fqn] -= 1
        self._land_complete()

    def _land_complete(self) -> None:
        """In the state's order and not the files', so that all hosts record one program."""
        while self._arrivals and not self._unread[name := next(iter(self._arrivals))]:
            self._arrivals.pop(name).land()
            del self.state_dict[name]
            if not self._arrivals:
                job.sync()


def _on_device(state: dict[str, Any]) -> dict[str, Tensor]:
    """Shards and DTensors tell PyTorch's planners their boxes themselves."""
    tensors = {name: unwrapped(x) for name, x in state.items() if isinstance(x, Tensor)}
    return {
        name: x
        for name, x in tensors.items()
        if x.device.type == "xla" and not isinstance(from_dtensor(x), Shard)
    }

"""What the Trainer's and Fabric's strategies share: ranks, collectives and spreading a model."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.utilities.data import has_iterable_dataset
from lightning.fabric.utilities.rank_zero import rank_zero_only
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics import Metric
from torchmetrics.metric import jit_distributed_available

import instep
from instep._base.trees import move
from instep._data.audience import Audience
from instep._runtime import job
from instep._runtime.collectives import GroupLike, broadcast_object
from instep._runtime.mesh import BATCH_AXES, Group, Mesh, group_along
from instep.lightning import _loaders
from instep.lightning._launcher import Launcher

T = TypeVar("T")


class Replicas:
    parallel_devices: list[torch.device] | None
    # The Trainer sets the first, and Fabric the second.
    num_nodes = _num_nodes = 1
    _is_predicting = _splits_loaders = _was_asked_for_sampler = False

    def __init__(
        self,
        sizes: dict[str, int],
        shard: str | None,
        plan: Mapping[str, str] | None,
        sequence_parallel: bool,
        interleave: int,
    ) -> None:
        self._sizes = sizes
        self.tensor_parallel = sizes["tensor"]
        self.interleave = interleave
        self.shard = shard
        self.plan = plan
        self.sequence_parallel = sequence_parallel

    @property
    def _replica_count(self) -> int:
        """How many replicas train together, once they have started."""
        local = len(self.parallel_devices or [None])
        if job.world_size() == 1:
            return local
        # One device of a host's several is a choice to work alone. A host's only one is not.
        return job.world_size() if local == job.local_size() else 1

    @property
    def is_distributed(self) -> bool:
        return self._replica_count > 1

    @property
    def world_size(self) -> int:
        return job.world_size() if self.is_distributed else 1

    @property
    def global_rank(self) -> int:
        return job.ordinal() if self.is_distributed else 0

    @property
    def local_rank(self) -> int:
        return job.local_ordinal() if self.is_distributed else 0

    @property
    def node_rank(self) -> int:
        return job.host_index() if self.is_distributed else 0

    @property
    def root_device(self) -> torch.device:
        return instep.device()

    @property
    def _mesh(self) -> Mesh:
        # Lightning does not pad predictions, so a replica may lack the batch to meet the others in.
        sizes = self._sizes | {"expert": 1} if self._is_predicting else self._sizes
        axes = {"pipeline": 1, "data": self.world_size // math.prod(sizes.values())} | sizes
        return Mesh(**{x: size for x, size in axes.items() if size > 1 or x in ("data", "tensor")})

    @property
    def _data(self) -> Group:
        """The replicas whose batches differ from this one's."""
        return (
            group_along(self._mesh, *BATCH_AXES)
            if self.world_size > 1
            else Group((job.ordinal(),), 0)
        )

    @property
    def distributed_sampler_kwargs(self) -> Any:
        """Lightning's samplers repeat samples, but for that of `predict`, which alone gets any."""
        if self._is_predicting:
            return {"num_replicas": self._data.size, "rank": self._data.rank}
        # Fabric asks only for a loader that is to be split, and tells that in no other way.
        self._was_asked_for_sampler = True
        return None

    def process_dataloader(self, dataloader: Any) -> Any:
        was_asked, self._was_asked_for_sampler = self._was_asked_for_sampler, False
        if self.world_size == 1:
            return dataloader
        # A replica may predict more batches than another, and they keep their indices.
        has_sampler = isinstance(dataloader, DataLoader) and not has_iterable_dataset(dataloader)
        if (self._splits_loaders or was_asked) and not (self._is_predicting and has_sampler):
            return _loaders.split(dataloader, self._mesh)
        return _loaders.as_given(dataloader, self._mesh)

    def _configure_launcher(self) -> None:
        asked, hosts = max(self.num_nodes, self._num_nodes), self.world_size // job.local_size()
        if asked > 1 and asked != hosts:
            raise ValueError(
                f"num_nodes is {asked}, and this job is on {max(hosts, 1)}. Start a process for "
                f"each replica on {asked} hosts, with srun or torchrun, and leave devices out."
            )
        if self._replica_count % math.prod(self._sizes.values()):
            given = (f"{axis}_parallel={size}" for axis, size in self._sizes.items() if size > 1)
            raise ValueError(
                f"{' times '.join(given)} needs a multiple of that many replicas, "
                f"but there are {self._replica_count}. Pass devices= or --replicas."
            )
        must_launch = self.is_distributed and job.world_size() == 1
        self._launcher: Any = Launcher(self._replica_count) if must_launch else None

    def setup_environment(self) -> None:
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]
        # torchmetrics finds its peers through torch.distributed.
        if self.world_size > 1 and not dist.is_initialized():
            dist.init_process_group("xla")

    def _spread(self, model: nn.Module, shard: str | None) -> None:
        metrics = [m for m in model.modules() if isinstance(m, Metric) and not m.process_group]
        for metric in metrics:
            if self.world_size < job.world_size():  # The default group holds other folds.
                metric.distributed_available_fn = _never_distributed
            elif metric.distributed_available_fn is _never_distributed:  # Fabric undoes nothing.
                metric.distributed_available_fn = jit_distributed_available
        if self.world_size == 1:
            model.to(self.root_device)
            return
        instep.parallelize(
            model, self._mesh, self.plan, shard, self.sequence_parallel, interleave=self.interleave
        )
        if metrics and self._data.size < self.world_size:  # Peers would count each sample again.
            groups = list(zip(*Audience.of(self._mesh).teams, strict=True))
            own, _ = dist.new_subgroups_by_enumeration(list(map(list, groups)))
            for metric in metrics:
                metric.process_group = own

    def _group(self, given: Any) -> GroupLike:
        return self._data if given is None or given is dist.group.WORLD else given

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Stacks the replicas' tensors along a new first dimension."""
        own = (tensor if sync_grads else tensor.detach()).unsqueeze(0)
        return instep.all_gather(own, 0, self._group(group)) if self.world_size > 1 else own

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.world_size == 1 or not isinstance(tensor, Tensor):
            return tensor
        op = _op_name(reduce_op)
        if op == "mean" and not (tensor.is_floating_point() or tensor.is_complex()):
            tensor = tensor.float()  # Lightning divides by the mean of the sample counts.
        return instep.all_reduce(tensor.detach(), op, self._group(group))

    all_reduce = reduce

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self.world_size == 1:
            return bool(decision)
        own = torch.tensor(bool(decision), device="cpu")
        return bool(instep.all_reduce(own, "and" if all else "or"))

    def barrier(self, name: str | None = None) -> None:  # noqa: ARG002
        if self.world_size > 1:
            instep.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        if self.world_size == 1:
            return obj
        return broadcast_object(obj, src)

    def _write(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        if self.global_rank == 0:
            plain = move(checkpoint, torch.device("cpu"))
            self.checkpoint_io.save_checkpoint(plain, path, storage_options)  # type: ignore[attr-defined]


def _never_distributed() -> bool:
    """A metric's `distributed_available_fn`. Unlike a lambda, it can be pickled with the metric."""
    return False


def _op_name(op: Any) -> str:
    if not isinstance(op, str):
        op = "sum" if op is None else getattr(op, "op", op).name
    return {"avg": "mean"}.get(op.lower(), op.lower())

"""One class for the Trainer and for Fabric, each of which demands its own base class."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from lightning.fabric.strategies.parallel import ParallelStrategy as FabricStrategy
from lightning.pytorch.strategies import ParallelStrategy as TrainerStrategy

from instep._parallel.data.sharded_state import check_kind
from instep.lightning._accelerator import InstepAccelerator
from instep.lightning._fabric import ForFabric, SyncControl
from instep.lightning._replicas import Replicas
from instep.lightning._trainer import ForTrainer


def _by_owner(name: str) -> Callable[..., Any]:
    """For a method that both have, with different arguments."""

    def method(self: "InstepStrategy", *args: Any, **kwargs: Any) -> Any:
        # Only Fabric sets `precision`.
        owner = ForTrainer if self._precision is None else ForFabric
        return getattr(owner, name)(self, *args, **kwargs)

    return method


class InstepStrategy(ForTrainer, ForFabric):  # type: ignore[misc]
    """`Trainer(strategy=InstepStrategy())` or `Fabric(strategy=InstepStrategy())`.

    Leave `accelerator` out. `tensor_parallel` and its kin are the sizes of a mesh's axes, and the
    other replicas form the data axis. The rest are `instep.parallelize`'s.
    """

    strategy_name = "instep"

    def __init__(
        self,
        tensor_parallel: int = 1,
        shard: str | None = None,
        plan: Mapping[str, str] | None = None,
        sequence_parallel: bool = False,
        pipeline_parallel: int = 1,
        context_parallel: int = 1,
        expert_parallel: int = 1,
        interleave: int = 1,
    ) -> None:
        sizes = {
            "pipeline": pipeline_parallel,
            "expert": expert_parallel,
            "context": context_parallel,
            "tensor": tensor_parallel,
        }
        for axis, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise ValueError(
                    f"InstepStrategy: {axis}_parallel must be a positive integer, not {size!r}."
                )
        check_kind("InstepStrategy", shard)
        if plan is not None and not isinstance(plan, Mapping):
            raise TypeError(
                'InstepStrategy: plan must be a dict, such as {"*.up": "column", "*.down": "row"}, '
                f"not {plan!r:.80}. Transformers' models need none."
            )
        if sequence_parallel and tensor_parallel == 1:
            raise ValueError(
                "InstepStrategy: sequence_parallel splits tokens along the tensor axis. "
                "Pass tensor_parallel=2 or more."
            )
        Replicas.__init__(self, sizes, shard, plan, sequence_parallel, interleave)
        accelerator = InstepAccelerator()
        FabricStrategy.__init__(self, accelerator)
        TrainerStrategy.__init__(self, accelerator)
        self._backward_sync_control = SyncControl()
        # Lightning takes torch_xla's presence for a TPU, and any accelerator of others' for a GPU.
        warnings.filterwarnings("ignore", "TPU available but not used")
        warnings.filterwarnings("ignore", "torch.cuda.amp.GradScaler is enabled, but CUDA is not")

    backward = _by_owner("backward")
    optimizer_step = _by_owner("optimizer_step")
    save_checkpoint = _by_owner("save_checkpoint")
    load_checkpoint = _by_owner("load_checkpoint")
    tensor_init_context = _by_owner("tensor_init_context")
    teardown = _by_owner("teardown")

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

    Leave `accelerator` out. `tensor_parallel` is the size of the tensor axis, and the others
    form the data axis. `shard`, `plan` and `sequence_parallel` are those of `instep.parallelize`.
    """

    strategy_name = "instep"

    def __init__(
        self,
        tensor_parallel: int = 1,
        shard: str | None = None,
        plan: Mapping[str, str] | None = None,
        sequence_parallel: bool = False,
    ) -> None:
        if not isinstance(tensor_parallel, int) or tensor_parallel < 1:
            raise ValueError(
                "InstepStrategy: tensor_parallel must be a positive integer, "
                f"not {tensor_parallel!r}."
            )
        check_kind("InstepStrategy", shard)
        if plan is not None and not isinstance(plan, Mapping):
            raise TypeError(
                'InstepStrategy: plan must be a dict, such as {"*.up": "column", "*.down": "row"}, '
                f"not {plan!r:.80}. GPT-2, Llama and BERT need none."
            )
        if sequence_parallel and tensor_parallel == 1:
            raise ValueError(
                "InstepStrategy: sequence_parallel splits tokens along the tensor axis. "
                "Pass tensor_parallel=2 or more."
            )
        Replicas.__init__(self, tensor_parallel, shard, plan, sequence_parallel)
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

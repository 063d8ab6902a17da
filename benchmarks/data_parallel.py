"""A data-parallel training step on two replicas, beside PyTorch's DDP on Gloo."""

import copy
from functools import partial

from torch.nn.parallel import DistributedDataParallel

import instep
from racing import REPLICAS, Step, main
from training import training_step
from workloads import build


def entrants(name: str) -> tuple[Step, Step]:
    model, batch = build(name, instep.ordinal())
    ours = instep.parallelize(copy.deepcopy(model), instep.Mesh(data=REPLICAS))
    peer = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return partial(training_step(ours), *batch), partial(training_step(peer), *batch)


if __name__ == "__main__":
    main(__doc__, "DDP", entrants)

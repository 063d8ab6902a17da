"""Gives an optimizer a state that a checkpoint can be loaded into."""

import torch
from torch.optim import Optimizer

from instep._base.optimizers import parameters_of
from instep._runtime import job, spmd
from instep._sharding.host_share import HostShare


def prime_optimizer(optimizer: Optimizer) -> Optimizer:
    """Takes a step with gradients of zero, which may change the weights. So load both after it."""
    earlier = [(x, x.grad) for x in parameters_of(optimizer) if x.requires_grad]
    try:
        for parameter, _ in earlier:
            parameter.grad = torch.zeros_like(parameter)
            if share := HostShare.by_mark(parameter):
                spmd.mark(parameter.grad, share.sharding)
        optimizer.step()
    finally:
        for parameter, grad in earlier:
            parameter.grad = grad
    job.sync()
    return optimizer

"""The backward pass of a micro-batch."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from instep._parallel.lending import lending


def backward(outputs: Sequence[Tensor], grads: Sequence[Tensor] | None = None) -> None:
    """Outside any autocast that the caller has opened for the forward pass."""
    # Fabric's wrapper raises in a backward pass that it has not been told of.
    fabric = getattr(sys.modules.get("lightning.fabric.wrappers"), "__dict__", {})
    told = [(fabric, name, True) for name in fabric.keys() & {"_in_fabric_backward"}]
    with torch.autocast(outputs[0].device.type, enabled=False), lending(told):
        torch.autograd.backward(outputs, grads)

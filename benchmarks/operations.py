"""Counts the floating-point operations in a step's products, convolutions and attention."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from workloads import build


def multiplications(name: str, args: tuple[Any, ...], result: Any) -> int:
    """Those that the formula needs: none is counted for recomputing, or for hidden keys."""
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return result.numel() * args[-1].size(-2)
    if name == "_grouped_mm":
        return args[0].numel() * args[1].size(-1)
    if name == "convolution":
        return result.numel() * args[1][0].numel()
    if name == "convolution_backward":
        return args[0].numel() * args[2][0].numel() * sum(args[-1][:2])
    if name == "_scaled_dot_product_flash_attention_for_cpu":
        query: Tensor = args[0]
        is_causal = args[4:5] == (True,)
        # Two products now, and four in the backward pass.
        return 6 * math.prod(query.shape) * args[1].size(-2) // (2 if is_causal else 1)
    return 0


class Counter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.total += 2 * multiplications(op.overloadpacket.__name__, args, result)
        return result


@cache
def operations_in_a_step(name: str) -> int:
    model, batch = build(name)
    # oneDNN's LSTM would hide its products.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), Counter() as counter:
        model(*batch).backward()
    return counter.total

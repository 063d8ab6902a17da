"""torch_xla's ways around its own lowering of a linear layer. Instep's needs none."""

from torch import Tensor, nn
from torch.nn import functional as F

EinsumLinear = nn.Linear


class XLAPatchedLinear:
    apply = staticmethod(F.linear)


def xla_patched_nn_linear_forward(m: nn.Linear, input: Tensor) -> Tensor:
    return F.linear(input, m.weight, m.bias)


def apply_xla_patch_to_nn_linear(module: nn.Module) -> nn.Module:
    return module


def apply_backward_optimization_barrier(m: nn.Module) -> None:
    """Like `xm.optimization_barrier_`, it would change no value."""

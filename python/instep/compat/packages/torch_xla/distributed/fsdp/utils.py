import functools
from typing import Any

from torch import nn

from ...utils.checkpoint import checkpoint


def checkpoint_module(module: nn.Module) -> nn.Module:
    """Makes the module compute its forward pass again in the backward pass. Returns it."""
    # Around the whole call, since it is the call that gathers sharded weights.
    module._compiled_call_impl = functools.partial(_call_checkpointed, module)
    return module


def _call_checkpointed(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(functools.partial(module._call_impl, **kwargs), *args)


def apply_xla_patch_to_nn_linear(module: nn.Module, patched_function: object = None) -> nn.Module:
    """Instep frees the gathered weights of a plain Linear, so there is nothing to patch."""
    return module

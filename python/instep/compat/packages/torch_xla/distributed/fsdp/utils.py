import functools

from torch import nn

from ...utils.checkpoint import checkpoint


def checkpoint_module(module: nn.Module) -> nn.Module:
    """Makes the module compute its forward pass again in the backward pass. Returns it."""
    module.forward = functools.partial(checkpoint, module.forward)
    return module


def apply_xla_patch_to_nn_linear(module: nn.Module, patched_function: object = None) -> nn.Module:
    """Instep frees the gathered weights of a plain Linear, so there is nothing to patch."""
    return module

"""Policies for `auto_wrap_policy`.

With `recurse`, one says whether to look among a module's children; without, whether to wrap it.
"""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn

_Kinds = Collection[type[nn.Module]]


def always_wrap_policy(*args: object, **kwargs: object) -> bool:
    return True


def lambda_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, lambda_fn: Callable[[nn.Module], bool]
) -> bool:
    return recurse or lambda_fn(module)


def transformer_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, transformer_layer_cls: _Kinds
) -> bool:
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def size_based_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    min_num_params: int = 10**8,
    force_leaf_modules: _Kinds | None = None,
    exclude_wrap_modules: _Kinds | None = None,
) -> bool:
    if recurse:
        barred = (nn.MultiheadAttention,) if force_leaf_modules is None else force_leaf_modules
    else:
        barred = exclude_wrap_modules or ()
    return unwrapped_params >= min_num_params and not isinstance(module, tuple(barred))


def wrap_children(
    module: nn.Module, policy: Callable[..., bool], wrap: Callable[[nn.Module], nn.Module]
) -> int:
    """Wraps what the policy chooses, innermost first. Returns how many elements that covers."""
    wrapped = 0
    # Attention reads its projection's weight, and never calls it.
    is_leaf = isinstance(module, nn.MultiheadAttention)
    if is_leaf or not policy(module=module, recurse=True, unwrapped_params=_size(module)):
        return 0
    for name, child in module.named_children():
        size = _size(child)
        inside = wrap_children(child, policy, wrap)
        can_be_called = type(child).forward is not nn.Module.forward
        if can_be_called and policy(module=child, recurse=False, unwrapped_params=size - inside):
            setattr(module, name, wrap(child))
            inside = size
        wrapped += inside
    return wrapped


def recursive_wrap(
    module: nn.Module,
    auto_wrap_policy: Callable[..., bool],
    wrapper_cls: Callable[..., nn.Module],
    ignored_modules: Collection[nn.Module] = (),
    ignored_params: Collection[nn.Parameter] = (),
    only_wrap_children: bool = False,
    **kwargs: Any,
) -> tuple[nn.Module, int]:
    """Returns the module, or its wrapper, and how many elements are now wrapped."""
    skipped = set(ignored_params).union(*(each.parameters() for each in ignored_modules))

    def policy(module: nn.Module, recurse: bool, unwrapped_params: int) -> bool:
        size = unwrapped_params - sum(x.numel() for x in module.parameters() if x in skipped)
        return module not in ignored_modules and auto_wrap_policy(
            module=module, recurse=recurse, unwrapped_params=size
        )

    inside = wrap_children(module, policy, lambda child: wrapper_cls(child, **kwargs))
    if only_wrap_children or not policy(module, False, _size(module) - inside):
        return module, inside
    return wrapper_cls(module, **kwargs), _size(module)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())

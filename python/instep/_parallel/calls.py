"""Runs code around a module's call."""

from collections.abc import Callable
from typing import Any

from torch import nn

Call = Callable[..., Any]


def wrap_call(module: nn.Module, wrap: Callable[[Call], Call]) -> None:
    """For code that lends a module other parameters, and must take them back whatever happens.

    A pair of forward hooks cannot: Ctrl-C skips the second, even with `always_call=True`, and the
    model would go on with copies that no optimizer updates. This is also outside the user's hooks.
    """
    module._call_impl = wrap(module._call_impl)  # type: ignore[method-assign]

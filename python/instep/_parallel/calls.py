"""Runs code around a module's call."""

import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

Call = Callable[..., Any]


def wrap_call(module: nn.Module, wrap: Callable[[Call], Call]) -> None:
    """For code that lends a module other parameters, and must take them back whatever happens.

    A pair of forward hooks cannot: Ctrl-C skips the second, even with `always_call=True`, and the
    model would go on with copies that no optimizer updates. This is also outside the user's hooks.
    """
    module._call_impl = _Wrapper(module, wrap(module._call_impl))  # type: ignore[method-assign]


def outside_dynamo(call: Call) -> Call:
    """It is imported only if it is tracing, since that takes a second."""
    return torch.compiler.disable(call) if torch.compiler.is_compiling() else call


@dataclass
class AroundForward:
    """Stands as a module's `forward`, inside its hooks. A copy of the module gets its own."""

    module: Any
    # What stood there before, if the class's own did not.
    inner: Call | None = field(init=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return outside_dynamo(self.call)(*args, **kwargs)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def install(self) -> None:
        self.inner = vars(self.module).get("forward")
        self.module.forward = self

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)


class _Wrapper:
    def __init__(self, module: nn.Module, call: Call) -> None:
        self._module, self._call = module, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Call:
        """A copy is lent nothing. Its shards are gathered as they are used."""
        return types.MethodType(type(self._module)._call_impl, memo[id(self._module)])

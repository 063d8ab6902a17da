"""The `torch.compile` backend "instep", which also answers to "openxla"."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from instep._imports import after_import

_REGISTRY = "torch._dynamo.backends.registry"


def install() -> None:
    after_import(_REGISTRY, lambda registry: registry.register_backend(_backend, name="instep"))
    # PyTorch registers this name itself, for torch_xla, and refuses to do so twice.
    after_import(
        "torch._dynamo.backends.torchxla",
        lambda _: sys.modules[_REGISTRY]._COMPILER_FNS.update(openxla=_backend),
    )


def _backend(graph: torch.fx.GraphModule, inputs: Sequence[Any], **_: Any) -> Callable[..., Any]:
    """The graph's ops join the step, which is compiled whole: forward, backward and optimizer."""
    from instep._blocks import compile_graph  # It takes a second, which only this call should pay.

    return compile_graph(graph, inputs)

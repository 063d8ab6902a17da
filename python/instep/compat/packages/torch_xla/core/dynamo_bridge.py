"""What torch.compile(backend="openxla") calls."""

from collections.abc import Callable
from typing import Any


def extract_compiled_graph(xla_model: Callable[..., Any], xla_args: Any) -> Callable[..., Any]:
    """Running the graph records it, and it is compiled with the rest of its step."""
    return xla_model

"""Annotations go to torch.profiler. There is no profiling server."""

import warnings
from typing import Any

from torch.profiler import record_function

from .. import _missing
from .._steps import sync

_ADVICE = "Use torch.profiler.profile, which shows xp.Trace's names."


class Trace(record_function):
    def __init__(self, name: str, **kwargs: Any) -> None:
        super().__init__(name)


class StepTrace(Trace):
    def __exit__(self, *error: Any) -> None:
        if error[0] is None:
            sync()
        super().__exit__(*error)


trace_me = Trace


def start_server(port: int, only_on_master: bool = True) -> None:
    """Scripts start one in case somebody connects, so this only warns."""
    warnings.warn(f"Instep starts no profiling server. {_ADVICE}", stacklevel=2)


__getattr__ = _missing.only(
    ("trace", "trace_detached", "start_trace", "stop_trace"), __name__, _ADVICE
)

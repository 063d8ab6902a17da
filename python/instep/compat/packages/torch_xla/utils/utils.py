"""`xu`: the helpers that torch_xla's examples use."""

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any


class SampleGenerator:
    """Yields `data`, `sample_count` times in each pass."""

    def __init__(self, data: Any, sample_count: int) -> None:
        self._data, self._count = data, sample_count

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(self._data, self._count)

    def __len__(self) -> int:
        return self._count


def check_env_flag(name: str, default: str = "") -> bool:
    return os.environ.get(name, default).lower() in ("1", "on", "true", "y", "yes")


def getenv_as(name: str, type: Callable[[str], Any], defval: Any = None) -> Any:
    if name not in os.environ:
        return defval
    return check_env_flag(name) if type is bool else type(os.environ[name])


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]

"""Makes a parallel model plain again, for a library that lends us the model for one run."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from instep._parallel.data.reducer import stop_reducing
from instep._parallel.models import forget
from instep._sharding.comparison import named_state
from instep._sharding.layout import layout_of
from instep._sharding.shard import Shard, as_plain
from instep._sharding.whole import gather

_ABSENT = object()


class Undo:
    """`parallelize` works by setting attributes and adding hooks. This notes which."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._changes: list[tuple[dict[Any, Any], Any, Any]] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        before = [(table, dict(table)) for table in self._tables()]
        yield
        self._changes = [
            (table, key, old.get(key, _ABSENT))
            for table, old in before
            for key, value in table.items()
            if old.get(key, _ABSENT) is not value
        ]

    def apply(self) -> None:
        """Leaves whole weights on the CPU. If any are sharded, every replica must call it."""
        for _, parameter in named_state(self._model):
            if layout := layout_of(parameter):
                parameter.grad = None
                whole = gather(parameter, layout)
                if isinstance(parameter, Shard):
                    as_plain(parameter)
                parameter.data = whole
        stop_reducing(self._model.parameters())
        for table, key, old in self._changes:
            if old is _ABSENT:
                table.pop(key, None)
            else:
                table[key] = old
        forget(self._model)
        self._model.cpu()

    def _tables(self) -> Iterator[dict[Any, Any]]:
        yield from map(vars, self._model.parameters())
        for module in self._model.modules():
            yield vars(module)
            for name, hooks in vars(module).items():
                if "_hooks" in name and isinstance(hooks, dict):
                    yield hooks

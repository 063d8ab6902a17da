"""Gives Lightning's loops the batches that `instep.loader` would. They move them themselves."""

from collections.abc import Iterable, Iterator
from typing import Any

from lightning.fabric.utilities.types import _Stateful

from instep._data.audience import Audience
from instep._data.feed import Feed
from instep._data.indices import length_of
from instep._runtime.mesh import Mesh


def split(source: Iterable[Any], mesh: Mesh) -> Iterable[Any]:
    kind = _ResumableSplit if isinstance(source, _Stateful) else _Split
    return kind(source, Feed(source, mesh))


def as_given(source: Iterable[Any], mesh: Mesh) -> Iterable[Any]:
    """Data replicas keep their own batches, however many. Tensor peers get the first one's."""
    audience = Audience.of(mesh)
    return source if len(audience.peers) == 1 else _AmongPeers(source, audience)


class _StandIn:
    """Lightning, and its users, look for the loader's dataset and samplers on it."""

    def __init__(self, source: Iterable[Any]) -> None:
        vars(self).update(getattr(source, "__dict__", {}))


class _AmongPeers(_StandIn):
    def __init__(self, source: Any, audience: Audience) -> None:
        super().__init__(source)
        self._instep_source, self._instep_audience = source, audience

    def __len__(self) -> int:
        return len(self._instep_source)

    def __iter__(self) -> Iterator[Any]:
        return self._instep_audience.from_first_peer(self._instep_source)


class _Split(_StandIn):
    def __init__(self, source: Any, feed: Feed) -> None:
        super().__init__(source)
        self._instep_feed = feed

    def __len__(self) -> int:
        return len(self._instep_feed)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._instep_feed)


class _ResumableSplit(_Split):
    """The source's own state is ahead, by the batches that are read and not yet trained on."""

    def __init__(self, source: Any, feed: Feed) -> None:
        super().__init__(source, feed)
        self._instep_source = source

    def state_dict(self) -> dict[str, Any]:
        state = self._instep_feed.state_dict()
        # Lightning stops at the length, and never asks for the batch that would end the epoch.
        if state["taken"] == length_of(self):
            state |= {"taken": 0, "start": None}
        return {"instep": state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "instep" in state:
            self._instep_feed.load_state_dict(state["instep"])
        else:  # One device saved it.
            self._instep_source.load_state_dict(state)

"""What each replica saves of its own, and whose a replica gets when it loads."""

import dataclasses
import math
from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from instep._checkpoint import frozen_base, streams
from instep._checkpoint.encoding import Encoder, decode
from instep._checkpoint.part import Part
from instep._checkpoint.place import Place, saved_place
from instep._data.loader import Loader
from instep._runtime import spmd


def describe(objects: Mapping[str, Any]) -> Any:
    random = streams.get()
    modules = {name: each for name, each in objects.items() if isinstance(each, nn.Module)}
    state = {
        "place": dataclasses.asdict(Place.here(objects)),
        "device_random": random.pop("device"),
        "host_random": random,
        "loaders": {k: v.state_dict() for k, v in objects.items() if isinstance(v, Loader)},
        "frozen": {name: frozen_base.sample(module) for name, module in modules.items()},
    }
    return Encoder().encode(state, "")


class NotOwnError(ValueError):
    """What is asked for differed between the saved replicas, none of which is this one."""


class Saved:
    """The replicas of a checkpoint, as one that loads it sees them."""

    def __init__(
        self, parts: Sequence[Part], objects: Mapping[str, Any], as_replica: int | None
    ) -> None:
        records = [part.record for part in parts]
        others = records[0].get("other_replicas", [])
        self._states = [decode(each) for each in [r["replica"] for r in records] + others]
        count, first = len(self._states), records[0]["items"]
        listed = [r.get("items", first) for r in records] + records[0].get("other_items", [])
        self._items = [{k: item or first[k] for k, item in each.items()} for each in listed]
        self._items += [first] * (count - len(listed))  # Format 1 kept only the first replica's.
        self._places = [saved_place(s["place"], i, count) for i, s in enumerate(self._states)]
        self._here = Place.here(objects)
        self._index = self._here.ordinal % count
        self._is_same = self._here.is_as_saved(self._places[self._index])
        if as_replica is not None and as_replica >= count:
            raise ValueError(f"It has {count} replicas, so as_replica must be less than that.")
        self._chosen = self._index if as_replica is None and self._is_same else as_replica

    def kinds(self) -> dict[str, str]:
        sources = self._items if self._chosen is None else [self._items[self._chosen]]
        return {name: item["kind"] for items in sources for name, item in items.items()}

    def state_of(self, name: str) -> Any:
        """An item's encoded state."""
        if self._chosen is not None:
            return self._items[self._chosen][name]["state"]
        first, *others = (items.get(name) for items in self._items)
        for ordinal, other in enumerate(others, 1):
            if other == first:
                continue
            what: str | None = name
            if first and other:
                what = _difference(decode(first["state"]), decode(other["state"]), name)
            if what:
                raise NotOwnError(
                    f"{what} differed between replicas 0 and {ordinal} when it was saved, and "
                    "this is another layout. Load in the saved layout, passing the model too, or "
                    "pass as_replica=0 to load to take what replica 0 had."
                )
        return self._items[0][name]["state"]

    def loaders(self) -> dict[str, Any]:
        here, ranks = self._here, self._by_data_rank()
        own = ranks[here.data_rank] if len(ranks) == here.data_ranks else self._states[0]
        return dict((self._states[self._index] if self._is_same else own)["loaders"])

    def random(self, differ_now: set[str]) -> streams.States:
        own = self._own_streams(differ_now)
        # In SPMD mode, the hosts' devices draw one stream together.
        return own | {"device": self._states[0]["device_random"]} if spmd.is_on() else own

    def _own_streams(self, differ_now: set[str]) -> streams.States:
        here = self._here
        # Without a model, tensor peers cannot be told, and the layout is most likely the saved one.
        if self._is_same or (not here.shards and here.replicas == len(self._states)):
            return _streams(self._states[self._index])
        saved = [_streams(state) for state in self._by_data_rank()]
        return streams.for_data_rank(here.data_rank, saved, differ_now)

    def frozen(self, name: str) -> list[frozen_base.Sample]:
        return [each for state in self._states for each in state.get("frozen", {}).get(name, ())]

    def _by_data_rank(self) -> list[dict[str, Any]]:
        firsts: dict[int, dict[str, Any]] = {}
        for place, state in zip(self._places, self._states, strict=True):
            firsts.setdefault(place.data_rank, state)
        return [firsts[rank] for rank in sorted(firsts)]


class Extras(UserDict[str, Any]):
    """Plain values, of which some raise if they are read. A saved loss stops no resume this way."""

    def __getitem__(self, name: str) -> Any:
        if isinstance(value := super().__getitem__(name), NotOwnError):
            raise ValueError(str(value))
        return value


def _streams(state: dict[str, Any]) -> streams.States:
    return {**state["host_random"], "device": state["device_random"]}


def _difference(one: Any, other: Any, name: str) -> str | None:
    """The path to the first thing that differs. Equal sets and dicts may have been in any order."""
    if isinstance(one, list | tuple) and type(other) is type(one):
        one, other = dict(enumerate(one)), dict(enumerate(other))
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        inner = (_difference(value, other[key], f"{name}/{key}") for key, value in one.items())
        return next(filter(None, inner), None)
    are_nan = all(isinstance(each, float) and math.isnan(each) for each in (one, other))
    return None if one == other or are_nan else name

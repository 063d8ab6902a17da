"""Describes a sharding as XLA does: a grid of tiles, and the devices that hold each."""

import enum
import math

import numpy as np

from instep._runtime.spmd import Sharding

# The devices that hold each tile.
Holders = dict[tuple[int, ...], list[int]]

_COPIES = " last_tile_dim_replicate"
_WHOLE = "{replicated}"


class ShardingType(enum.IntEnum):
    """The numbers are those of XLA's OpSharding."""

    REPLICATED = 0
    MAXIMAL = 1
    TUPLE = 2
    TILED = 3
    MANUAL = 4
    PARTIAL = 5
    UNKNOWN = 6


def copies_of(sharding: Sharding) -> int:
    return len(sharding.devices) // math.prod(sharding.tiles)


def type_of(sharding: Sharding) -> ShardingType:
    if math.prod(sharding.tiles) == 1:
        return ShardingType.REPLICATED
    return ShardingType.TILED if copies_of(sharding) == 1 else ShardingType.PARTIAL


def holders_of(sharding: Sharding) -> Holders:
    holders: Holders = {tile: [] for tile in np.ndindex(sharding.tiles)}
    for device in sorted(sharding.devices):
        holders[sharding.tile_of(device)].append(device)
    return holders


def text_of(sharding: Sharding | None) -> str:
    """Such as "{devices=[2,1,2]0,1,2,3 last_tile_dim_replicate}"."""
    if sharding is None:
        return ""
    if (kind := type_of(sharding)) is ShardingType.REPLICATED:
        return _WHOLE
    is_partial = kind is ShardingType.PARTIAL
    grid = ",".join(map(str, [*sharding.tiles, *[copies_of(sharding)] * is_partial]))
    devices = ",".join(str(each) for group in holders_of(sharding).values() for each in group)
    return f"{{devices=[{grid}]{devices}{_COPIES * is_partial}}}"


def grid_in(text: str, device_count: int) -> np.ndarray:
    """The devices that such a text names, with a last dimension for a tile's copies."""
    if text in ("", _WHOLE):
        return np.arange(device_count)
    body = text.removeprefix("{devices=[").removesuffix("}")
    try:
        shape, devices = (
            list(map(int, x.split(","))) for x in body.removesuffix(_COPIES).split("]")
        )
        return np.reshape(devices, shape if body.endswith(_COPIES) else [*shape, 1])
    except ValueError:
        raise ValueError(
            f'Expected a sharding such as "{{devices=[2,2]0,1,2,3}}" or "{_WHOLE}", not {text!r}.'
        ) from None

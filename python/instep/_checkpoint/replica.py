"""What differs between replicas without being a shard: random state, and loaders' positions."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from instep import _device_module, _host_random, _job
from instep._checkpoint.encoding import Encoder, decode
from instep._checkpoint.part import Part
from instep._layout import layout_of
from instep._loader import Loader


def describe(objects: Mapping[str, Any]) -> Any:
    state = {
        "place": _place(objects),
        "device_random": _host_random.to_bytes(_device_module.get_rng_state()),
        "host_random": _host_random.get_state(),
        "loaders": {k: v.state_dict() for k, v in objects.items() if isinstance(v, Loader)},
    }
    return Encoder().encode(state, "")


def choose(parts: Sequence[Part], objects: Mapping[str, Any]) -> dict[str, Any]:
    """This replica's own state if the layout is the saved one, or else the first replica's.

    Tensor peers must draw alike, and replicas that were not peers may not have.
    """
    saved = [part.record["replica"] for part in parts] + parts[0].record.get("other_replicas", [])
    states = [decode(saved[i % len(saved)]) for i in (_job.ordinal(), 0)]
    return dict(states[0] if states[0]["place"] == _place(objects) else states[1])


def restore_random(state: dict[str, Any]) -> None:
    _device_module.set_rng_state(_host_random.from_bytes(state["device_random"]))
    _host_random.set_state(state["host_random"])


def _place(objects: Mapping[str, Any]) -> Any:
    modules = (module for module in objects.values() if isinstance(module, nn.Module))
    layouts = (layout_of(parameter) for module in modules for parameter in module.parameters())
    groups = {group.ordinals for layout in layouts if layout for group in layout.split_over}
    return [_job.world_size(), sorted(groups)]

"""Keeps tensor peers drawing the same numbers on the device, however each is seeded."""

from typing import Any

import torch.distributed as dist

from instep._base.native import core
from instep._runtime import device_module
from instep._runtime.collectives import gather_objects
from instep._runtime.mesh import Group


def agree_on_seed(group: Group) -> None:
    """All take the first member's state."""
    device_module.set_rng_state(gather_objects(device_module.get_rng_state(), group)[0])
    device_module.newly_seeded.discard(core.current_index())


def agree_if_seeded(group: Group, *_hook_arguments: Any) -> None:
    """Seeding is no collective, so the peers agree as they next call their model."""
    if core.current_index() not in device_module.newly_seeded:
        return
    generator = core.default_generator(core.current_index())
    try:
        states = gather_objects((generator.initial_seed(), generator.get_offset()), group)
    except dist.DistError as error:
        raise RuntimeError(f"Seed the device on all tensor peers, or on none. {error}") from error
    if len(set(states)) > 1 and any(draws for _, draws in states):
        raise RuntimeError(
            "Tensor peers were given different seeds, and have drawn different numbers on the "
            'device since. Seed them alike, as with seed + mesh["data"].rank.'
        )
    agree_on_seed(group)

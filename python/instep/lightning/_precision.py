"""The strategy's precision plugin."""

import copy
from typing import TypeVar

import torch
from lightning.fabric.plugins import MixedPrecision as FabricMixedPrecision
from lightning.pytorch.plugins import MixedPrecision

Plugin = TypeVar("Plugin")


def for_xla(given: Plugin) -> Plugin:
    """Lightning builds mixed precision for CUDA whenever the accelerator is not one of its own."""
    if not isinstance(given, MixedPrecision | FabricMixedPrecision) or given.device == "xla":
        return given
    plugin = copy.copy(given)  # It may be of a user's subclass.
    plugin.device = "xla"
    if given.scaler is not None:
        # One for CUDA has turned itself off if there is none, and has kept no settings.
        plugin.scaler = torch.amp.GradScaler("xla")
        if settings := given.scaler.state_dict():
            plugin.scaler.load_state_dict(settings)
    return plugin

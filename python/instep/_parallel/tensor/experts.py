"""A mixture's experts, each split by its hidden features as an MLP is.

They are Transformers' modules that hold all the experts' matrices in 3-D parameters.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from instep._base.native import core
from instep._parallel.tensor.layers import SplitLayer
from instep._sharding.cutting import Parts
from instep._sharding.layout import locally

# Transformers' `use_experts_implementation` describes a module's parameters with these.
_TRAITS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
_DOWN_BIAS = "down_proj_bias"


@dataclass
class Experts(SplitLayer):
    """Runs the module's own code on this rank's features, and sums once, after the weighting."""

    def cuts(self) -> dict[str, tuple[int, Parts]]:
        return _cuts_of(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        # A stand-in, since a module that was lent tensors might be left with them by Ctrl-C.
        twin: Any = object.__new__(type_before_parametrizations(self.module))
        own = {name: self._own(name) for name in self.cuts()}
        bias = self._own(_DOWN_BIAS) if self.module.has_bias else None
        args = tuple(map(self._entering, args))
        kwargs = {name: self._entering(x) for name, x in kwargs.items()}
        with locally():
            if bias is not None:  # Every rank adds it.
                own[_DOWN_BIAS] = self._entering(bias) / self.group.size
            vars(twin).update(vars(self.module), **own)
            partial = type(twin).forward(twin, *args, **kwargs)
        return core.summed(partial, False, self.group.ordinals)

    def _entering(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        core.join_parts(x)
        return core.copy_to_region(x, self.group.ordinals) if x.is_floating_point() else x


def is_experts(module: nn.Module) -> bool:
    return all(trait in vars(module) for trait in _TRAITS)


def can_split_experts(module: nn.Module) -> bool:
    """Any other parameter, such as that of a norm over an expert's output, needs the whole."""
    return (
        is_experts(module)
        and not getattr(module, "has_post_expert_norm", False)
        and {name for name, _ in module.named_parameters()} - {_DOWN_BIAS} == set(_cuts_of(module))
        and _activates_by_parts(module)
    )


def hidden_features(module: Any) -> int:
    return int(module.down_proj.size(_cuts_of(module)["down_proj"][0]))


def _cuts_of(module: Any) -> dict[str, tuple[int, Parts]]:
    up = "gate_up_proj" if module.has_gate else "up_proj"
    outputs, inputs = (2, 1) if module.is_transposed else (1, 2)
    cuts: dict[str, tuple[int, Parts]] = {up: (outputs, _parts(module)), "down_proj": (inputs, 1)}
    if module.has_bias:
        cuts[f"{up}_bias"] = (1, _parts(module))
    return cuts


def _parts(module: Any) -> int:
    """A gate that is interleaved with its values is cut with them."""
    return 2 if module.has_gate and module.is_concatenated else 1


def _activates_by_parts(module: Any) -> bool:
    """A family may have a gate of its own, which only a trial shows to act on each feature."""
    activate, parts = module._apply_gate if module.has_gate else module.act_fn, _parts(module)
    features = hidden_features(module)
    x = torch.arange(features * (1 + module.has_gate), dtype=torch.float32, device="cpu").sin()
    x = x.view(1, parts, features, -1)
    try:
        halves = [activate(half.flatten(1)) for half in x.chunk(2, dim=2)]
        return torch.allclose(torch.cat(halves, -1), activate(x.flatten(1)), atol=1e-6)
    except RuntimeError:
        return False

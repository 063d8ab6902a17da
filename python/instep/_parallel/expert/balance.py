"""Takes a mixture's balancing loss over all the layers and tokens that one device would see."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from instep._parallel.expert.mixture import TokenCount, padded_rows
from instep._runtime.collectives import all_gather

_SETTINGS = "router_aux_loss_coef", "num_experts", "num_experts_per_tok"


@dataclass
class Balance:
    """A forward hook, which puts its own in place of the loss that the model has added."""

    # Of the replicas whose tokens count together.
    tokens: TokenCount
    # In a pipeline, the router logits of the layers that have run so far, on any stage.
    logits: list[Tensor] | None = field(default=None, init=False)

    def install(self, model: nn.Module) -> None:
        for module in model.modules():
            if hasattr(type(module), "_init_weights") and _has_balancing_loss(module):
                module.register_forward_hook(self, with_kwargs=True)

    def __call__(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if not wants_router_logits(module, kwargs):
            return
        function = _loss_function(module)
        if not (
            function and all(hasattr(module, x) for x in _SETTINGS) and hasattr(output, "keys")
        ):
            raise ValueError(
                f"The balancing loss of this {type(module).__name__} would cover only this "
                "replica's layers and tokens. Leave return_dict alone, turn output_router_logits "
                'off, or use a mesh without "expert" and "pipeline".'
            )
        logits = list(output.router_logits) if self.logits is None else self.logits
        output["router_logits"] = tuple(logits)
        given = inspect.signature(type(module).forward).bind(module, *args, **kwargs).arguments
        mask = given.get("attention_mask")
        if self.tokens.group.size > 1:
            own = logits[0].new_ones(len(logits[0])) if mask is None else mask.flatten()
            rows = self.tokens.padded(len(own))
            padded = [padded_rows(x, rows) for x in (*logits, own.float())]
            *logits, mask = all_gather(padded, group=self.tokens.group)
            mask = mask[None]
        whole = function(tuple(logits), module.num_experts, module.num_experts_per_tok, mask)
        if output.loss is not None:
            output["loss"] = output.loss + module.router_aux_loss_coef * (whole - output.aux_loss)
        output["aux_loss"] = whole


def wants_router_logits(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    asked = kwargs.get("output_router_logits")
    config = getattr(module, "config", None)
    return bool(getattr(config, "output_router_logits", False) if asked is None else asked)


def routers_of(model: nn.Module) -> dict[nn.Module, int]:
    """Those whose outputs Transformers collects, each with the place of its logits among them."""
    routers = {}
    for owner in model.modules():
        recorder = (getattr(owner, "_can_record_outputs", None) or {}).get("router_logits")
        kind, ending = getattr(recorder, "target_class", None), getattr(recorder, "layer_name", "")
        for name, module in owner.named_modules() if kind else ():
            if isinstance(module, kind) and (not ending or ending.strip(".") in name):  # type: ignore[arg-type]
                routers[module] = recorder.index  # type: ignore[union-attr]
    return routers


def _has_balancing_loss(module: nn.Module) -> bool:
    return any(name.endswith("aux_loss_coef") for name in vars(module))


def _loss_function(module: nn.Module) -> Callable[..., torch.Tensor] | None:
    """Each family has its own beside its classes."""
    sources = (sys.modules.get(kind.__module__) for kind in type(module).__mro__)
    return next(filter(None, (getattr(x, "load_balancing_loss_func", None) for x in sources)), None)

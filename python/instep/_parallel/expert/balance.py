"""Takes a mixture's balancing loss over all the layers and tokens that one device would see."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from instep._base.modules import modules_down_to
from instep._parallel.expert.mixture import TokenCount, padded_rows
from instep._runtime.collectives import all_gather


@dataclass
class Balance:
    """Puts its own in place of the loss that the model has added."""

    # Of the replicas whose tokens count together.
    tokens: TokenCount
    # In a pipeline, the router logits of the layers that have run so far, on any stage.
    logits: list[Tensor] | None = field(default=None, init=False)
    # Those of this replica's last pass, until its loss has been replaced.
    _own: Sequence[Tensor] | None = field(default=None, init=False)

    def install(self, model: nn.Module) -> None:
        for name, owner in model.named_modules():
            if not (hasattr(type(owner), "_init_weights") and _may_balance(owner)):
                continue
            owner.base_model.register_forward_hook(self._note)
            # PEFT calls `forward` itself, so only a hook further out may run.
            for caller in modules_down_to(model, name):
                caller.register_forward_hook(
                    functools.partial(self._replace, owner), with_kwargs=True
                )

    def _note(self, _backbone: nn.Module, _args: Any, output: Any) -> None:
        self._own = getattr(output, "router_logits", None) or None

    def _replace(self, owner: Any, _caller: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        own, self._own = self._own, None
        if own is None:
            return
        function, settings = _loss_function(owner), _settings_of(owner, kwargs)
        if not function or None in settings or getattr(output, "aux_loss", None) is None:
            raise ValueError(
                f"The balancing loss of this {type(owner).__name__} would cover only this "
                "replica's layers and tokens. Leave return_dict alone, turn output_router_logits "
                'off, or use a mesh without "expert" and "pipeline".'
            )
        logits = list(own if self.logits is None else self.logits)
        if "router_logits" in output:
            output["router_logits"] = tuple(logits)
        given = inspect.signature(type(owner).forward).bind_partial(owner, *args).arguments
        mask = (given | kwargs).get("attention_mask")
        if self.tokens.group.size > 1:
            counted = logits[0].new_ones(len(logits[0])) if mask is None else mask.flatten()
            rows = self.tokens.padded(len(counted))
            padded = [padded_rows(x, rows) for x in (*logits, counted.float())]
            *logits, mask = all_gather(padded, group=self.tokens.group)
            mask = mask[None]
        coefficient, experts, chosen = settings
        whole = function(tuple(logits), experts, chosen, mask)
        if output.loss is not None:
            output["loss"] = output.loss + coefficient * (whole - output.aux_loss)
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


def _may_balance(model: Any) -> bool:
    """A model with a head, that computes such a loss."""
    code = inspect.unwrap(type(model).forward).__code__
    return model.base_model is not model and "aux_loss" in code.co_varnames


def _settings_of(model: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The coefficient, which TRL passes, the number of experts, and how many a token gets."""
    sources = kwargs, vars(model), vars(model.config.get_text_config())
    return [
        next((x[name] for x in sources if x.get(name) is not None), None)
        for name in ("router_aux_loss_coef", "num_experts", "num_experts_per_tok")
    ]


def _loss_function(module: nn.Module) -> Callable[..., torch.Tensor] | None:
    """Each family has its own beside its classes."""
    sources = (sys.modules.get(kind.__module__) for kind in type(module).__mro__)
    return next(filter(None, (getattr(x, "load_balancing_loss_func", None) for x in sources)), None)

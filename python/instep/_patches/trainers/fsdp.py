"""Meets the FSDP settings of Accelerate and of Trainer with Instep's own sharded state."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from instep._parallel.calls import Call, wrap_call
from instep._runtime import spmd

# By the name of FSDP1's strategy, or FSDP2's `reshard_after_forward`.
_KINDS: dict[str | bool, str | None] = {
    True: "parameters",
    "FULL_SHARD": "parameters",
    "HYBRID_SHARD": "parameters",
    False: "optimizer",
    "SHARD_GRAD_OP": "optimizer",
    "HYBRID_SHARD_ZERO2": "optimizer",
    "_HYBRID_SHARD_ZERO2": "optimizer",
    "NO_SHARD": None,
}


@dataclass(frozen=True)
class Settings:
    """Those that change a result, or what a replica holds. The rest tune FSDP's own schedule."""

    shard: str | None = None
    compute_dtype: torch.dtype | None = None
    # Finds the modules to compute again in the backward pass.
    checkpointed: Callable[[nn.Module], list[nn.Module]] | None = None

    def apply_around_calls(self, model: Any) -> None:
        """After `parallelize`, so that a recomputation gathers its weights too."""
        if self.checkpointed and getattr(model, "supports_gradient_checkpointing", False):
            model.activation_checkpointing_enable()  # It also keeps the cache from a second write.
        elif self.checkpointed:
            for module in self.checkpointed(model):
                wrap_call(module, _checkpointing)
        if self.compute_dtype not in (None, torch.float32):
            wrap_call(model, torch.autocast("xla", self.compute_dtype))


def _checkpointing(call: Call) -> Call:
    return functools.partial(checkpoint, call, use_reentrant=False)


def of_plugin(plugin: Any) -> Settings:
    offload = plugin.cpu_offload
    if getattr(offload, "offload_params", False) or type(offload).__name__ == "CPUOffloadPolicy":
        raise ValueError(
            "FSDP's cpu_offload is not supported on the xla device, where the optimizer steps. "
            "Turn it off, and shard over more replicas if the state does not fit."
        )
    choice = plugin.reshard_after_forward
    choice = plugin.sharding_strategy if choice is None else choice
    return Settings(
        _KINDS[getattr(choice, "name", True if choice is None else choice)],
        getattr(plugin.mixed_precision_policy, "param_dtype", None),
        functools.partial(_wrapped_by, plugin) if plugin.activation_checkpointing else None,
    )


def _wrapped_by(plugin: Any, model: nn.Module) -> list[nn.Module]:
    plugin.set_auto_wrap_policy(model)
    if (policy := plugin.auto_wrap_policy) is None:
        raise ValueError(
            f"FSDP's activation_checkpointing cannot tell the blocks of a {type(model).__name__}. "
            "Give an auto_wrap_policy, with the classes to wrap or their least size."
        )

    def within(module: nn.Module) -> list[nn.Module]:
        if inner := [each for child in module.children() for each in within(child)]:
            return inner
        size = sum(each.numel() for each in module.parameters())
        return [module] if policy(module=module, recurse=False, nonwrapped_numel=size) else []

    return within(model)


def is_v2(args: Any) -> bool:
    return bool(args.fsdp_config["xla"] and args.fsdp_config["xla_fsdp_v2"])


def of_training_arguments(args: Any) -> Settings:
    from accelerate import FullyShardedDataParallelPlugin

    config = args.fsdp_config
    if is_v2(args) and not spmd.is_on():
        raise RuntimeError(
            "xla_fsdp_v2 needs SPMD mode. Set XLA_USE_SPMD=1, or call torch_xla.runtime.use_spmd() "
            "before making the TrainingArguments."
        )
    if not config["xla"]:
        return of_plugin(FullyShardedDataParallelPlugin(**args.fsdp_plugin_args))
    if args.xla_fsdp_config.get("sharding_groups"):
        raise ValueError(
            "Trainer shards over all the replicas that get different batches, so it takes no "
            "sharding_groups. Remove them from xla_fsdp_settings."
        )
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        cpu_offload=config.get("cpu_offload", False),
        activation_checkpointing=config["xla_fsdp_grad_ckpt"],
        auto_wrap_policy="size_based_wrap"
        if config["min_num_params"]
        else "transformer_based_wrap",
        min_num_params=config["min_num_params"],
        transformer_cls_names_to_wrap=config.get("transformer_layer_cls_to_wrap"),
    )
    dtype = args.xla_fsdp_config.get("compute_dtype")
    return Settings("parameters", dtype, of_plugin(plugin).checkpointed)

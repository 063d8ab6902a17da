"""What replaces the methods of Transformers' `Trainer`."""

import inspect
import json
from pathlib import Path
from typing import Any

from safetensors import safe_open

from instep._patches.trainers import counting, fsdp
from instep._runtime.collectives import all_reduce, gather_objects


def is_on_device(trainer: Any) -> bool:
    return bool(trainer.accelerator.distributed_type == "XLA")


def shard_as_instep(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """The Trainer is kept from its FSDP settings, and its accelerator gets them."""
    given = inspect.signature(original).bind(trainer, *args, **kwargs).arguments.get("args")
    wants_fsdp = given is not None and given.fsdp and given.device.type == "xla"
    if not wants_fsdp:
        original(trainer, *args, **kwargs)
        return
    settings = fsdp.of_training_arguments(given)
    # Under FSDPv2 it sets the global mesh and shards its loaders, and only its wrapper is unwanted.
    names = () if fsdp.is_v2(given) else ("fsdp", "fsdp_plugin_args")
    hidden = {name: vars(given)[name] for name in names}
    vars(given).update(dict.fromkeys(hidden))
    try:
        original(trainer, *args, **kwargs)
    finally:
        vars(given).update(hidden)
    trainer.is_fsdp_xla_enabled = False
    trainer.accelerator._instep_fsdp = settings


def follow_model(original: Any, trainer: Any) -> None:
    original(trainer)
    if not is_on_device(trainer):
        return
    counting.follow_models(trainer.accelerator, [trainer.model])
    if counting.has_peers() and hasattr(trainer.args, "generation_batch_size"):
        raise ValueError(
            f"{type(trainer).__name__} sizes its groups of completions by the whole job, and this "
            "model's replicas do not all get different batches. Use a mesh with only a data axis."
        )


def divide_count(
    original: Any,
    trainer: Any,
    model: Any,
    inputs: Any,
    return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:
    """That is the same for a loss that uses the count, and is right too for one that ignores it."""
    replicas = trainer.accelerator.num_processes // trainer.get_tp_size()
    is_scaled = (
        trainer.args.average_tokens_across_devices
        and (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func)
        and num_items_in_batch is not None
    )
    if not is_on_device(trainer) or not is_scaled or replicas == 1:
        return original(trainer, model, inputs, return_outputs, num_items_in_batch)
    loss, outputs = original(trainer, model, inputs, True, num_items_in_batch / replicas)
    return (loss / replicas, outputs) if return_outputs else loss / replicas


def average_last_losses(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if is_on_device(trainer):
        trainer._tr_loss = all_reduce(trainer._tr_loss, "mean", counting.data_group())
    return original(trainer, *args, **kwargs)


def sum_operations(original: Any, trainer: Any) -> None:
    if is_on_device(trainer):
        trainer.current_flos = sum(gather_objects(trainer.current_flos, counting.data_group()))
    original(trainer)


def resume_renamed(
    original: Any, trainer: Any, resume_from_checkpoint: str, model: Any = None
) -> None:
    if not _load_renamed(
        trainer, trainer.model if model is None else model, resume_from_checkpoint
    ):
        original(trainer, resume_from_checkpoint, model)


def load_best_renamed(original: Any, trainer: Any) -> None:
    if not _load_renamed(trainer, trainer.model, trainer.state.best_model_checkpoint):
        original(trainer)


def _load_renamed(trainer: Any, model: Any, folder: str) -> bool:
    """`save_pretrained` may rename and split weights, which only `from_pretrained` undoes."""
    if not is_on_device(trainer) or not hasattr(type(model), "config_class"):
        return False
    if _saved_names(Path(folder)) <= model.state_dict().keys():
        return False
    saved, report = type(model).from_pretrained(
        folder, config=model.config, dtype=model.dtype, output_loading_info=True
    )
    state = {k: x for k, x in saved.state_dict().items() if k not in report["missing_keys"]}
    trainer._issue_warnings_after_load(model.load_state_dict(state, strict=False))
    return True


def _saved_names(folder: Path) -> set[str]:
    if (file := folder / "model.safetensors").is_file():
        with safe_open(file, "pt") as weights:
            return set(weights.keys())
    index = folder / "model.safetensors.index.json"
    return set(json.loads(index.read_text())["weight_map"]) if index.is_file() else set()

"""What a check changes in other libraries, so that they save nothing and open no socket."""

import functools
import importlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch.distributed as dist

from instep import _job
from instep._check.files import Files
from instep._imports import after_import

_LIGHTNINGS = "lightning.pytorch", "pytorch_lightning"
_FABRICS = "lightning.fabric", "lightning_fabric"

# These gather a whole model, write several files or upload them, so they do not run at all.
_SKIPPED = [
    "accelerate.accelerator:Accelerator.save_model",
    "accelerate.accelerator:Accelerator.save_state",
    "peft.peft_model:PeftModel.save_pretrained",
    "torch.distributed.checkpoint.state_dict_saver:save",
    "transformers.configuration_utils:PreTrainedConfig.save_pretrained",
    "transformers.modeling_utils:PreTrainedModel.save_pretrained",
    "transformers.processing_utils:ProcessorMixin.save_pretrained",
    "transformers.tokenization_utils_base:PreTrainedTokenizerBase.save_pretrained",
    "transformers.trainer:Trainer._save_checkpoint",
    "transformers.trainer:Trainer.push_to_hub",
    "transformers.trainer:Trainer.save_model",
    "transformers.utils.hub:PushToHubMixin.push_to_hub",
    *(f"{package}.fabric:Fabric.save" for package in _FABRICS),
    *(f"{package}.trainer.trainer:Trainer.save_checkpoint" for package in _LIGHTNINGS),
]
# Functions, and their parameter with a path. These write from native code, or before any step.
_WRITERS = [
    ("torch:save", "f"),
    ("torch.serialization:save", "f"),
    ("torch.jit._script:RecursiveScriptModule.save", "f"),
    ("safetensors.numpy:save_file", "filename"),
    ("safetensors.torch:save_file", "filename"),
    ("torch.utils.tensorboard.writer:FileWriter.__init__", "log_dir"),
    *((f"{each}.loggers.csv_logs:CSVLogger.__init__", "root_dir") for each in _FABRICS),
    *((f"{each}.loggers.tensorboard:TensorBoardLogger.__init__", "root_dir") for each in _FABRICS),
    *((f"{each}.loggers.csv_logs:CSVLogger.__init__", "save_dir") for each in _LIGHTNINGS),
]
_READERS = [
    ("torch:load", "f"),
    ("torch.jit:load", "f"),
    ("safetensors.numpy:load_file", "filename"),
    ("safetensors.torch:load_file", "filename"),
]


def withhold_saves(files: Files) -> None:
    def skip(name: str, _function: Any) -> Any:
        return lambda *_, **__: files.withheld.setdefault(name)

    for place in _SKIPPED:
        module, _, name = place.partition(":")
        _replace(place, functools.partial(skip, name if "." in name else f"{module}.{name}"))
    for places, route in (_WRITERS, files.for_writing), (_READERS, files.for_reading):
        for place, parameter in places:
            _replace(place, functools.partial(_rerouted, parameter, route))


def meet_in_file(path: Path) -> None:
    """c10d's TCP store asks a name server about clients, and Gloo waits for absent replicas."""
    meetings = itertools.count()

    def meet(_url: str, **_: Any) -> Iterator[tuple[dist.Store, int, int]]:
        store = dist.PrefixStore(str(next(meetings)), dist.FileStore(str(path), -1))
        yield store, _job.ordinal(), _job.world_size()

    def without_gloo(backend: str) -> str:
        return dist.Backend("xla") if "gloo" in backend else backend

    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    handlers.update(env=meet, tcp=meet, file=meet)
    _replace(
        "torch.distributed.distributed_c10d:_new_process_group_helper",
        functools.partial(_rerouted, "backend", without_gloo),
    )


def _replace(place: str, make: Callable[[Any], Any]) -> None:
    """Once the module is imported, and if this version of it has the function."""
    module_name, _, path = place.partition(":")
    *owners, name = path.split(".")

    def replace(module: ModuleType) -> None:
        owner = getattr(module, owners[0], None) if owners else module
        if function := getattr(owner, name, None):
            setattr(owner, name, functools.wraps(function)(make(function)))

    after_import(module_name, replace)


def _rerouted(parameter: str, route: Callable[[Any], Any], function: Any) -> Any:
    """`function`, but that it gets `route(x)` in place of one argument."""
    place = list(inspect.signature(function).parameters).index(parameter)

    def rerouted(*args: Any, **kwargs: Any) -> Any:
        if parameter in kwargs:
            kwargs[parameter] = route(kwargs[parameter])
        elif place < len(args):
            args = (*args[:place], route(args[place]), *args[place + 1 :])
        return function(*args, **kwargs)

    return rerouted

"""Fills a model's shards from safetensors, with no replica reading the whole."""

import copy
import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from instep._base.modules import modules_down_to
from instep._checkpoint.frozen_base import is_adapter, loaded_layers
from instep._checkpoint.objects import listed
from instep._checkpoint.tensor_file import Location, PathLike, TensorFile
from instep._runtime import job, rehearsal
from instep._runtime.collectives import gather_objects
from instep._sharding.layout import layout_or_whole
from instep._sharding.shard import laid_out_like
from instep._sharding.whole import own_part, scatter

# A shard of columns lies in every row, and rows are read this many bytes at a time.
_BLOCK_BYTES = 16 << 20


def loading_of(model: nn.Module, weights: PathLike | None) -> Callable[[], None] | None:
    """What fills `model` once it is sharded. None if it keeps its own values."""
    if rehearsal.director:
        return rehearsal.director.loading_of(model, weights)
    return None if weights is None else functools.partial(load_weights, model, weights, read_shard)


def load_weights(
    model: nn.Module, weights: PathLike, read: Callable[[TensorFile, str, Tensor], Tensor]
) -> None:
    """Leaves all of `model` on the device. Each tensor stays the same Python object.

    `weights` is a safetensors file, an index of such files, or a Transformers folder.
    """
    files = {key: file for file in _open(Location.of(weights)) for key in file.entries}
    names: dict[Tensor, list[str]] = {}
    parameters = model.named_parameters(remove_duplicate=False)
    for name, tensor in itertools.chain(parameters, model.named_buffers(remove_duplicate=False)):
        names.setdefault(tensor, []).append(name)

    keys = {}
    for tensor, aliases in names.items():
        spellings = (key for name in aliases for key in _spellings(name, model))
        if key := next((key for key in spellings if key in files), None):
            keys[tensor] = key
            if (saved := files[key].entries[key].shape) != (
                own := layout_or_whole(tensor).whole_shape
            ):
                raise ValueError(
                    f"{key} has shape {list(saved)} in {files[key].file}, and the model needs "
                    f"{list(own)}. Build the model from the config of these weights."
                )
    if not keys:
        raise ValueError(f"{weights} has none of the model's tensors, only {listed(files)}.")
    absent = {tensor: aliases[0] for tensor, aliases in names.items() if tensor not in keys}
    made = _make_absent(model, absent, weights)
    # Among meta parameters, one that has values was given them on purpose.
    if not all(tensor.is_meta for tensor in keys if isinstance(tensor, nn.Parameter)):
        _refuse_absent(model, absent, weights)
    layers = (each for each in model.modules() if each._parameters.get("weight") in keys)
    loaded_layers.update(layers)

    for tensor in names:
        if tensor in keys:
            values = read(files[keys[tensor]], keys[tensor], tensor)
        else:
            values = made.get(tensor, tensor.detach())
        replace(tensor, values.to(job.device()))
    job.sync()


def _open(path: Location) -> list[TensorFile]:
    if path.is_folder():
        usual = [path / "model.safetensors", path / "model.safetensors.index.json"]
        found = [file for file in usual if file.is_file()]
        if not found:
            raise FileNotFoundError(
                f"{path} has no model.safetensors or model.safetensors.index.json. Name the "
                "safetensors file itself. A folder of instep.save is for instep.load."
            )
        path = found[0]
    if not path.is_file():
        path.check_bucket()
        raise FileNotFoundError(
            f"There is no file or folder {path}. Download a model from the hub first, with "
            "huggingface_hub.snapshot_download."
        )
    if not path.path.endswith(".json"):
        return [TensorFile(path)]
    try:
        members = sorted(set(map(os.fspath, path.read_json()["weight_map"].values())))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not an index of safetensors files: {error!r}.") from error
    return [TensorFile(path.parent / member) for member in members]


def _spellings(name: str, model: nn.Module) -> Iterator[str]:
    """The keys under which PEFT and Transformers would look for a tensor."""
    yield name
    if hasattr(model, "peft_config"):
        name = name.removeprefix("base_model.model.")
        name = re.sub(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)", "", name)
    older = name.replace("LayerNorm.weight", "LayerNorm.gamma")
    for each in name, older.replace("LayerNorm.bias", "LayerNorm.beta"):
        yield each
        if prefix := getattr(model, "base_model_prefix", ""):
            yield from (each.removeprefix(f"{prefix}."), f"{prefix}.{each}")


def read_shard(file: TensorFile, key: str, like: Tensor) -> Tensor:
    layout = layout_or_whole(like)
    if not like.dim() or not math.prod(layout.whole_shape):
        return file.read(key).to(like.dtype)
    rest = layout.whole_shape[1:]
    step = max(1, _BLOCK_BYTES // (math.prod(rest) * file.entries[key].dtype.itemsize))
    blocks = (
        (
            (start, *(0 for _ in rest)),
            file.read(key, range(start, min(start + step, first + count))),
        )
        for first, count in sorted({(piece.start[0], piece.shape[0]) for piece in layout.pieces})
        for start in range(first, first + count, step)
    )
    return scatter(blocks, layout, like.shape, like.dtype)


def _zeros(like: Tensor) -> Tensor:
    return torch.zeros(like.shape, dtype=like.dtype, device="cpu")


def replace(tensor: Tensor, values: Tensor) -> None:
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    values.__dict__.update(tensor.__dict__)
    laid_out_like(values, tensor)
    torch.utils.swap_tensors(tensor, values)


def _make_absent(
    model: nn.Module, absent: dict[Tensor, str], weights: PathLike
) -> dict[Tensor, Tensor]:
    """Values for the meta tensors that the file lacks. The others keep their own."""
    meta = {tensor: name for tensor, name in absent.items() if tensor.is_meta}
    made = _new_adapters(model, meta)
    for tensor, name in meta.items():
        if (values := _rebuilt_buffer(model, name)) is not None:
            made[tensor] = values
    if unmade := [name for tensor, name in meta.items() if tensor not in made]:
        raise ValueError(
            f"{weights} lacks {listed(unmade, 20)}, and the model has no values for them. Add "
            "them to the file, or make them on the CPU before parallelize."
        )
    return made


def _refuse_absent(model: nn.Module, absent: dict[Tensor, str], weights: PathLike) -> None:
    """A file should have all of a state_dict, but for adapters."""
    expected = model.state_dict(keep_vars=True).keys() & absent.values()
    if missing := [name for name in expected if not is_adapter(model, name)]:
        raise ValueError(
            f"{weights} lacks {listed(missing, 20)}. Add them to the file. If they are new, as a "
            'head is, build the model under torch.device("meta") and then make only them on the '
            "CPU, and they keep their values."
        )


def _rebuilt_buffer(model: nn.Module, name: str) -> Tensor | None:
    """Transformers computes the buffers that it does not save, such as rotary frequencies."""
    path, _, key = name.rpartition(".")
    lineage = modules_down_to(model, path)
    module, owners = lineage[-1], [each for each in lineage if hasattr(type(each), "_init_weights")]
    if not owners or key not in module._non_persistent_buffers_set:
        return None

    def initialized_from(filling: int) -> Tensor:
        stand_in = copy.copy(module)
        stand_in._parameters = {
            k: p if p is None else nn.Parameter(p.to("meta"), False)
            for k, p in module._parameters.items()
        }
        stand_in._buffers = {
            k: b if b is None else _zeros(b).fill_(filling) for k, b in module._buffers.items()
        }
        with torch.no_grad(), torch.device("cpu"):
            owners[-1]._init_weights(stand_in)  # type: ignore[operator]
        return stand_in.get_buffer(key)

    # It was really computed only if what it held before does not matter.
    values = initialized_from(0)
    return values if torch.equal(values, initialized_from(1)) else None


def _new_adapters(model: nn.Module, meta: dict[Tensor, str]) -> dict[Tensor, Tensor]:
    """PEFT puts LoRA's matrices where the base is. They get its default start, alike everywhere."""
    matches = {t: re.search(r"\.lora_([AB])\.([^.]+)\.weight$", name) for t, name in meta.items()}
    if not any(matches.values()):
        return {}
    generator = torch.Generator("cpu").manual_seed(gather_objects(torch.initial_seed())[0])
    configs, made = getattr(model, "peft_config", {}), {}
    for tensor, match in matches.items():
        if match and getattr(configs.get(match[2]), "init_lora_weights", None) is True:
            made[tensor] = _zeros(tensor)
            if match[1] == "A":
                whole = torch.empty(layout_or_whole(tensor).whole_shape, device="cpu")
                nn.init.kaiming_uniform_(whole, a=math.sqrt(5), generator=generator)
                made[tensor] = own_part(
                    whole.to(tensor.dtype), layout_or_whole(tensor), tensor.shape
                )
    return made

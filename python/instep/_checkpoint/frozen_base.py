"""The frozen base of a PEFT model, which a checkpoint leaves out and the script builds again."""

import math
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from instep._sharding.dtensor import from_dtensor
from instep._sharding.layout import Layout, Piece, layout_or_whole, overlap
from instep._sharding.shard import local_of

# A tensor's key and whole shape, an index into it, and the value there.
Sample = tuple[str, tuple[int, ...], tuple[int, ...], float]

_SAMPLES_OF_A_PIECE = 3

# The layers whose weight came from `weights=`.
loaded_layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_adapter(module: nn.Module, key: str) -> bool:
    """PEFT keeps each of an adapter's tensors under the adapter's name."""
    return not set(getattr(module, "peft_config", ())).isdisjoint(key.split("."))


def frozen_base(module: nn.Module) -> dict[str, Tensor]:
    if not getattr(module, "peft_config", None):
        return {}
    return {
        key: parameter
        for key, parameter in module.named_parameters(remove_duplicate=False)
        if not parameter.requires_grad and not is_adapter(module, key)
    }


def left_out(module: nn.Module) -> dict[str, Tensor]:
    """All of the frozen base, but for embeddings that may have rows that no file has."""
    base = frozen_base(module)
    if not base or not hasattr(module, "get_input_embeddings") or _has_stored_vocabulary(module):
        return base
    model: Any = module
    try:
        ends = model.get_input_embeddings(), model.get_output_embeddings()
    except NotImplementedError:  # It has no vocabulary.
        return base
    layers = (layer for end in ends if isinstance(end, nn.Module) for layer in end.modules())
    unloaded = (layer for layer in layers if layer not in loaded_layers)
    kept = {id(parameter) for layer in unloaded for parameter in layer.parameters(recurse=False)}
    return {key: parameter for key, parameter in base.items() if id(parameter) not in kept}


def _has_stored_vocabulary(model: Any) -> bool:
    """Resizing changes the model's config, and not the one beside the pretrained weights."""
    try:
        stored = type(model.config).from_pretrained(model.name_or_path, local_files_only=True)
        sizes = {each.get_text_config().vocab_size for each in (stored, model.config)}
    except (AttributeError, OSError, ValueError):
        return False
    return bool(model.name_or_path) and len(sizes) == 1


def sample(module: nn.Module) -> list[Sample]:
    """Enough values of what is left out to tell another base, in any layout and dtype."""
    samples: list[Sample] = []
    for key, parameter in left_out(module).items():
        if parameter.is_meta or not parameter.is_floating_point():
            continue
        layout, local = _part_of(parameter)
        for piece in layout.pieces if local.numel() else ():
            for step in range(_SAMPLES_OF_A_PIECE):
                offsets = ((size - 1) * step // (_SAMPLES_OF_A_PIECE - 1) for size in piece.shape)
                index = tuple(map(sum, zip(piece.start, offsets, strict=True)))
                samples += [(key, layout.whole_shape, index, v) for v in _at(local, [piece], index)]
    return samples


def check_same(name: str, module: nn.Module, samples: list[Sample]) -> None:
    by_key: dict[str, set[Sample]] = {}
    for each in samples:
        by_key.setdefault(each[0], set()).add(each)
    for key, parameter in module.named_parameters(remove_duplicate=False):
        if key not in by_key or parameter.is_meta or not parameter.is_floating_point():
            continue
        layout, local = _part_of(parameter)
        for _, shape, index, saved in by_key[key]:
            if shape != layout.whole_shape or any(
                math.isfinite(saved) and not math.isclose(saved, own, rel_tol=2**-6, abs_tol=1e-7)
                for own in _at(local, layout.pieces, index)
            ):
                raise ValueError(
                    f"{name}.{key} is not the frozen weight that these adapters were trained on, "
                    "which a checkpoint leaves out. Build the base as it was, under the same seed "
                    "if part of it is random. To move adapters to another base, use PEFT's "
                    "save_pretrained."
                )


def _part_of(parameter: Tensor) -> tuple[Layout, Tensor]:
    shard = from_dtensor(parameter)
    return layout_or_whole(shard), local_of(shard)


def _at(local: Tensor, pieces: Iterable[Piece], index: tuple[int, ...]) -> list[float]:
    """The value at an index of the whole tensor, if one of the pieces has it."""
    found = (overlap(piece, index, (1,) * len(index)) for piece in pieces)
    return [float(local[point.local_start]) for point in found if point]

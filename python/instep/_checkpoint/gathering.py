"""Brings sharded tensors to the CPU: a replica's own boxes, or the whole."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from instep._checkpoint.encoding import Held
from instep._checkpoint.part import Chunk
from instep._checkpoint.together import meet
from instep._sharding import checksums
from instep._sharding.dtensor import from_dtensor
from instep._sharding.layout import Piece, box, layout_of, layout_or_whole
from instep._sharding.shard import local_of
from instep._sharding.whole import gather


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The plain model's `state_dict`, as whole CPU tensors. Tied weights stay one tensor.

    If the model is sharded, every replica must call it, and each gets all of it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"full_state_dict takes a torch.nn.Module, not {type(model).__name__}.")
    state = model.state_dict(keep_vars=True)
    tensors = {id(x): from_dtensor(x) for x in state.values() if isinstance(x, Tensor)}
    if layouts := [layout for layout in map(layout_of, tensors.values()) if layout]:
        meet("instep.full_state_dict")
        subjects = [
            checksums.Subject(name, x, checksums.WEIGHT_CURE, layout_or_whole(x).pieces)
            for name, parameter in model.named_parameters()
            if (x := tensors.get(id(parameter))) is not None
        ]
        # Along other axes, such as one of folds, the replicas may hold other models.
        for group in dict.fromkeys(each for layout in layouts for each in layout.split_over):
            checksums.check(subjects, "in instep.full_state_dict", group)
    wholes = {key: gather(tensor, layout_or_whole(tensor)) for key, tensor in tensors.items()}
    for name, value in state.items():
        state[name] = wholes.get(id(value), value)
    return state


def chunks_of(name: str, held: Held, pieces: Iterable[Piece], replica: int = 0) -> list[Chunk]:
    """Copies, which training cannot change. They are cut on the CPU, to compile nothing."""
    local = local_of(held.values()).to("cpu", copy=True).resolve_conj().resolve_neg()
    chunks = []
    for piece in pieces:
        values = local[box(piece.local_start, piece.shape)]
        if values.shape != local.shape or not values.is_contiguous():
            values = values.clone(memory_format=torch.contiguous_format)
        is_whole = piece.shape == held.layout.whole_shape
        chunks.append(Chunk(name, piece.start, values, is_whole, replica))
    return chunks

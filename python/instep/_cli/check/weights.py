"""Gives a checked model weights that take no memory and no reading."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from instep._checkpoint import pretrained
from instep._checkpoint.tensor_file import Location, PathLike, TensorFile
from instep._runtime import job
from instep._sharding.comparison import named_state


def blank_loading(
    model: nn.Module, weights: PathLike | None
) -> tuple[Callable[[], None] | None, str | None]:
    """As `pretrained.loading_of`, and what a real run would lack."""
    if weights is None:
        if not any(tensor.is_meta for _, tensor in named_state(model)):
            return None, None
        lack = "The model is on the meta device. A real run needs parallelize(weights=...)."
    elif (path := Location.of(weights)).is_file() or path.is_folder():
        # It still checks the names and the shapes.
        return functools.partial(pretrained.load_weights, model, weights, _read_buffers_only), None
    else:
        lack = f"There are no weights at {path}. A real run needs them."
    return functools.partial(_fill, model), lack


def _read_buffers_only(file: TensorFile, key: str, like: Tensor) -> Tensor:
    return (
        _blank(like) if isinstance(like, nn.Parameter) else pretrained.read_shard(file, key, like)
    )


def _fill(model: nn.Module) -> None:
    for _, tensor in list(named_state(model)):
        values = _blank(tensor) if tensor.is_meta else tensor.detach()
        pretrained.replace(tensor, values.to(job.device()))
    job.sync()


def _blank(like: Tensor) -> Tensor:
    """Unlike PyTorch's zeros, NumPy's take no pages until somebody writes to them."""
    memory = torch.from_numpy(np.zeros(max(like.nbytes, like.itemsize), np.uint8))
    return memory.view(like.dtype)[: like.numel()].view(like.shape)

"""Saves a file for each device tensor, so that the host holds one at a time."""

import itertools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from instep._base.trees import map_leaves

from ..core import xla_model as xm


@dataclass
class TensorReference:
    tid: int


def save(data: Any, path: Any, master_only: bool = True, global_master: bool = False) -> None:
    xm._maybe_convert_to_cpu(data, convert=False)
    if master_only and not xm.is_master_ordinal(local=not global_master):
        return
    _folder(path).mkdir(exist_ok=True)
    for stale in _folder(path).glob("tensor_*.pt"):
        stale.unlink()
    numbers = itertools.count()

    def write(tensor: torch.Tensor) -> Any:
        if not xm.is_xla_tensor(tensor):
            return tensor
        reference = TensorReference(next(numbers))
        torch.save(tensor.cpu(), _file(path, reference))
        return reference

    torch.save(map_leaves(data, torch.Tensor, write), path)


def load(path: Any) -> Any:
    """The tensors come back on the CPU. The file is unpickled, so load only what you trust."""
    data = torch.load(path, weights_only=False)
    return map_leaves(data, TensorReference, lambda reference: torch.load(_file(path, reference)))


def _folder(path: Any) -> Path:
    return Path(f"{os.fspath(path)}.tensors")


def _file(path: Any, reference: TensorReference) -> Path:
    return _folder(path) / f"tensor_{reference.tid}.pt"

"""How work and its results travel between a launcher and its replicas."""

import io
import marshal
import pickle
import types
from typing import Any

import cloudpickle
import torch


def pack(value: Any, device: str) -> bytes:
    """Pickles `value`, functions from a notebook included. Device tensors arrive on `device`."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, types.CodeType):
                # cloudpickle would drop the file's name, which errors need.
                return marshal.loads, (marshal.dumps(item),)
            if not isinstance(item, torch.Tensor) or item.device.type != "xla":
                return super().reducer_override(item)
            is_parameter = isinstance(item, torch.nn.Parameter)
            return _place, (
                item.detach().cpu(),
                device,
                is_parameter,
                item.requires_grad and item.is_leaf,
            )

    with io.BytesIO() as file:
        Pickler(file).dump(value)
        return file.getvalue()


def unpack(data: bytes) -> Any:
    return pickle.loads(data)


def _place(
    data: torch.Tensor, device: str, is_parameter: bool, requires_grad: bool
) -> torch.Tensor:
    data = data.to(device)
    return (
        torch.nn.Parameter(data, requires_grad)
        if is_parameter
        else data.requires_grad_(requires_grad)
    )

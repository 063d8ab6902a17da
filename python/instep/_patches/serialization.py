"""Makes `torch.save`, `torch.load`, pickle and `copy.deepcopy` treat the device as any other."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from instep._runtime.registration import as_bytes


def _on_xla(replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(replacement)
    def method(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if type(self) in (Tensor, UntypedStorage) and self.device.type == "xla":
            return replacement(original, self, *args, **kwargs)
        return original(self, *args, **kwargs)

    return method


def refuse_to_share(original: Any, size: int, *, device: Any = "cpu") -> Any:
    if torch.device(device).type == "xla":
        raise RuntimeError(
            "Processes cannot share an xla tensor. Keep a DataLoader's dataset on the CPU."
        )
    return original(size, device=device)


@_on_xla
def clone(_original: Any, storage: UntypedStorage) -> UntypedStorage:
    return as_bytes(storage).clone().untyped_storage()


@_on_xla
def deepcopy(original: Any, tensor: Tensor, memo: dict[int, Any]) -> Any:
    is_known = id(tensor) in memo
    copied = original(tensor, memo)
    if not (is_known or tensor.is_conj() or tensor.is_neg()):
        storage = copy.deepcopy(tensor.untyped_storage(), memo)
        with torch.no_grad():
            copied.set_(storage, tensor.storage_offset(), tensor.size(), tensor.stride())
    return copied


@_on_xla
def reduce(_original: Any, tensor: Tensor, _protocol: int) -> Any:
    torch.utils.hooks.warn_if_has_hooks(tensor)
    storage: Any = tensor.untyped_storage()
    view: tuple[Any, ...] = tensor.storage_offset(), tuple(tensor.size()), tensor.stride()
    view += tensor.requires_grad, OrderedDict()
    flags = torch._utils.get_tensor_metadata(tensor)
    if tensor.dtype in torch.storage._new_dtypes():
        return torch._utils._rebuild_tensor_v3, (storage, *view, tensor.dtype, flags)
    storage = torch.TypedStorage(wrap_storage=storage, dtype=tensor.dtype, _internal=True)
    return torch._utils._rebuild_tensor_v2, (storage, *view, flags)


@_on_xla
def write_file(original: Any, storage: UntypedStorage, *args: Any) -> Any:
    return original(storage.cpu(), *args)


@_on_xla
def set_from_file(original: Any, storage: UntypedStorage, *args: Any) -> Any:
    return storage.copy_(original(UntypedStorage(storage.nbytes()), *args))


@_on_xla
def byteswap(original: Any, storage: UntypedStorage, dtype: torch.dtype) -> None:
    on_cpu = storage.cpu()
    original(on_cpu, dtype)
    storage.copy_(on_cpu)

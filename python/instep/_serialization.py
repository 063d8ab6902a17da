"""Makes `torch.save`, `torch.load`, pickle and `copy.deepcopy` treat the device as any other.

PyTorch believes that an `xla` tensor has no storage, and would copy each of two views on its own.
"""

import copy
import functools
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from instep._native import core


def install() -> None:
    torch.serialization.register_package(31, _tag_storage, _restore_storage)
    for owner, name, replacement in [
        (Tensor, "__deepcopy__", _deepcopy),
        (Tensor, "_reduce_ex_internal", _reduce),
        (UntypedStorage, "clone", _clone),
        # These would go through the storage's address, which on the device leads nowhere.
        (UntypedStorage, "_write_file", _write_file),
        (UntypedStorage, "_set_from_file", _set_from_file),
        (UntypedStorage, "byteswap", _byteswap),
    ]:
        setattr(owner, name, _on_xla(replacement, getattr(owner, name)))
    _refuse_shared_memory()


def _on_xla(replacement: Any, original: Any) -> Any:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = type(self) in (Tensor, UntypedStorage)
        if is_plain and self.device.type == "xla":
            return replacement(original, self, *args, **kwargs)
        return original(self, *args, **kwargs)

    return method


def _refuse_shared_memory() -> None:
    """A data loader's worker collates into shared memory."""
    new_shared: Any = UntypedStorage._new_shared

    def checked(size: int, *, device: Any = "cpu") -> Any:
        if torch.device(device).type == "xla":
            raise RuntimeError(
                "Processes cannot share an xla tensor. Keep a DataLoader's dataset on the CPU."
            )
        return new_shared(size, device=device)

    UntypedStorage._new_shared = staticmethod(checked)  # type: ignore[method-assign]


def _tag_storage(storage: Any) -> str | None:
    return str(storage.device) if storage.device.type == "xla" else None


def _restore_storage(storage: Any, location: str) -> Any:
    """It goes to this replica's device, whichever replica saved it."""
    if location.partition(":")[0] != "xla":
        return None
    return _as_bytes(storage).to(f"xla:{core.current_index()}").untyped_storage()


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _clone(_original: Any, storage: UntypedStorage) -> UntypedStorage:
    return _as_bytes(storage).clone().untyped_storage()


def _deepcopy(original: Any, tensor: Tensor, memo: dict[int, Any]) -> Any:
    is_known = id(tensor) in memo
    copied = original(tensor, memo)
    if not (is_known or tensor.is_conj() or tensor.is_neg()):
        storage = copy.deepcopy(tensor.untyped_storage(), memo)
        with torch.no_grad():
            copied.set_(storage, tensor.storage_offset(), tensor.size(), tensor.stride())
    return copied


def _reduce(_original: Any, tensor: Tensor, _protocol: int) -> Any:
    torch.utils.hooks.warn_if_has_hooks(tensor)
    storage: Any = tensor.untyped_storage()
    view: tuple[Any, ...] = tensor.storage_offset(), tuple(tensor.size()), tensor.stride()
    view += tensor.requires_grad, OrderedDict()
    flags = torch._utils.get_tensor_metadata(tensor)
    if tensor.dtype in torch.storage._new_dtypes():
        return torch._utils._rebuild_tensor_v3, (storage, *view, tensor.dtype, flags)
    storage = torch.TypedStorage(wrap_storage=storage, dtype=tensor.dtype, _internal=True)
    return torch._utils._rebuild_tensor_v2, (storage, *view, flags)


def _write_file(original: Any, storage: UntypedStorage, *args: Any) -> Any:
    return original(storage.cpu(), *args)


def _set_from_file(original: Any, storage: UntypedStorage, *args: Any) -> Any:
    return storage.copy_(original(UntypedStorage(storage.nbytes()), *args))


def _byteswap(original: Any, storage: UntypedStorage, dtype: torch.dtype) -> None:
    on_cpu = storage.cpu()
    original(on_cpu, dtype)
    storage.copy_(on_cpu)

"""Python's plain data as JSON, with its tensors set apart. Decoding runs nothing from the file."""

import base64
import collections
import functools
import math
import pathlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep._checkpoint.tensor_file import DTYPES
from instep._sharding.dtensor import from_dtensor
from instep._sharding.host_share import HostShare
from instep._sharding.layout import Layout, all_of, layout_of

_MAPPINGS: dict[str, Any] = {
    "counter": collections.Counter,
    "ordered": collections.OrderedDict,
    "dict": dict,
}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
# Each takes three levels of JSON, whose own limit leaves room for the record around them.
_MOST_LEVELS = 64


@dataclass(frozen=True)
class Held:
    """A replica's part of a tensor that is being saved."""

    local: Tensor
    layout: Layout
    # Whether replicas that hold the same box must hold the same values, as of a parameter.
    is_alike: bool
    # In SPMD mode, `local` has the whole shape, and the layout is of this.
    share: HostShare | None = None

    @staticmethod
    def like(parameter: Tensor, local: Tensor) -> "Held":
        if share := HostShare.of(local):
            return Held(local, share.layout, True, share)
        if (shard := from_dtensor(local)) is not local:
            parameter = local = shard
        layout = layout_of(parameter)
        is_alike = layout is not None or isinstance(parameter, torch.nn.Parameter)
        return Held(local, layout or all_of(local.shape), is_alike)

    def values(self) -> Tensor:
        """The local tensor of its layout."""
        return self.share.download(self.local) if self.share else self.local


@dataclass(frozen=True)
class Stored:
    """A whole tensor in a checkpoint."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_device: bool
    # Where replicas held different tensors under one name: the first that held this one.
    replica: int


class Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Held] = {}
        self.holders: dict[str, int] = {}
        # By the id of the tensor, which each keeps alive.
        self._helds: dict[int, tuple[Tensor, Held]] = {}
        self._fields: dict[int, dict[str, Any]] = {}

    def credit(self, name: str, holder: int) -> None:
        """Makes all that is encoded refer to the tensor of that name that `holder` writes."""
        if holder:
            self.holders[name] = self._fields[id(self.tensors[name].local)]["replica"] = holder

    def encode(self, value: Any, name: str, level: int = 0) -> Any:
        """A tensor is named by its path from `name`."""
        if level > _MOST_LEVELS:
            raise ValueError(
                f"{name:.60} contains itself, or nests deeper than the limit of {_MOST_LEVELS} "
                "levels. Flatten it."
            )
        inner = functools.partial(self.encode, level=level + 1)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            kind = "ndarray" if isinstance(value, np.ndarray) else "numpy_scalar"
            return {kind: self.encode(torch.from_numpy(np.array(value)), name)}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor | Held):
            return self._tensor(value if isinstance(value, Held) else self._held(value), name)
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, pathlib.PurePath):
            return {"path": str(value)}
        if isinstance(value, torch.dtype):
            return {"dtype": _name_of(value, name)}
        prefix = f"{name}/" if name else ""
        if isinstance(value, Mapping):
            kind = next((k for k, each in _MAPPINGS.items() if isinstance(value, each)), "dict")
            pairs = value.items()
            return {kind: [[inner(k, name), inner(v, f"{prefix}{k}")] for k, v in pairs]}
        if isinstance(value, list | tuple | set | frozenset):
            items = [inner(item, f"{prefix}{i}") for i, item in enumerate(value)]
            return next(({k: items} for k, t in _SEQUENCES.items() if isinstance(value, t)), items)
        raise TypeError(
            f"save: {name} is of type {type(value).__name__}, which only pickle could keep. Turn "
            "it into numbers, strings, tensors, lists and dicts, or pass it as an argument of its "
            "own with state_dict and load_state_dict methods."
        )

    def _held(self, tensor: Tensor) -> Held:
        return self._helds.setdefault(id(tensor), (tensor, Held.like(tensor, tensor)))[1]

    def _tensor(self, held: Held, name: str) -> Any:
        local = held.local
        if local.is_meta or local.layout != torch.strided:
            raise ValueError(f"{name} must be a dense tensor that has values.")
        if id(local) not in self._fields:  # A tied weight is kept once.
            while name in self.tensors:
                name += "'"
            self.tensors[name] = held
            self._fields[id(local)] = {
                "name": name,
                "shape": list(held.layout.whole_shape),
                "dtype": _name_of(local.dtype, name),
                "on_device": local.device.type == "xla",
            }
        return {"tensor": self._fields[id(local)]}


def _name_of(dtype: torch.dtype, owner: str) -> str:
    for name, each in DTYPES.items():
        if each == dtype:
            return name
    raise TypeError(f"save: {owner} is {dtype}, which safetensors lacks. Convert it first.")


def decode(tree: Any, fetch: Callable[[Stored], Any] = lambda stored: stored) -> Any:
    """Each tensor becomes what `fetch` makes of it."""
    if isinstance(tree, list):
        return [decode(item, fetch) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, value),) = tree.items()
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(decode(value, fetch)))
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(value, fetch))
    match kind:
        case "tensor":
            shape, dtype = tuple(value["shape"]), DTYPES[value["dtype"]]
            holder = value.get("replica", 0)
            return fetch(Stored(value["name"], shape, dtype, value["on_device"], holder))
        case "ndarray" | "numpy_scalar":
            tensor = decode(value, fetch)
            if not isinstance(tensor, Tensor):
                return tensor
            return tensor.numpy() if kind == "ndarray" else tensor.numpy()[()]
        case "float":
            return float(value)
        case "bytes":
            return base64.b64decode(value)
        case "path":
            return pathlib.Path(value)
        case "dtype":
            return DTYPES[value]
    raise ValueError(f"The checkpoint holds a value of the unknown kind {kind!r}.")

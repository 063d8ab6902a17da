"""What replaces the functions through which Transformers and TRL reach kernels of their own."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from instep._sharding.shard import whole_of


def admit_xla(original: Any, *args: Any, **kwargs: Any) -> Any:
    """It checks only a device that is given by name. With no kernels for it, layers stay plain."""
    if kwargs.get("device") == "xla":
        kwargs["device"] = torch.device("xla")
    return original(*args, **kwargs)


def give_whole_head(original: Any, *args: Any) -> Any:
    return original(*tree_map_only(Tensor, whole_of, args))

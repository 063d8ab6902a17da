"""Tells DTensor how the device's attention op may be split: by samples or by heads."""

from types import ModuleType
from typing import Any

import torch


def register(dtensor: ModuleType) -> None:
    """`dtensor` is torch.distributed.tensor, which takes a second to import."""
    from torch.distributed.tensor.experimental import register_sharding

    whole = dtensor.Replicate()

    def splits(query: Any, key: Any) -> list[Any]:
        # Heads that share a key must stay together, whichever of the mesh's axes split them.
        # DTensor itself makes no more parts than there are keys.
        keys, counts = key.shape[1], {1}
        for size in query.mesh.shape:
            counts |= {count * size for count in counts if count * size <= keys}
        heads_divide = query.shape[1] == keys or all(keys % count == 0 for count in counts)
        return [whole, dtensor.Shard(0), *[dtensor.Shard(1)] * heads_divide]

    def of_mask(mask: Any, split: Any) -> list[Any]:
        if mask is None:
            return []
        dim = -1 if split is whole else split.dim + mask.ndim - 4
        return [dtensor.Shard(dim) if dim >= 0 and mask.shape[dim] > 1 else whole]

    def forward(query: Any, key: Any, *_args: Any, attn_mask: Any = None, **_options: Any) -> Any:
        return [([x] * 2, [x] * 3 + of_mask(attn_mask, x)) for x in splits(query, key)]

    def backward(
        _grad: Any, query: Any, key: Any, *_args: Any, attn_mask: Any = None, **_options: Any
    ) -> Any:
        return [([x] * 3, [x] * 6 + of_mask(attn_mask, x)) for x in splits(query, key)]

    aten = torch.ops.aten
    register_sharding(aten._scaled_dot_product_flash_attention_for_cpu.default)(forward)
    register_sharding(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)(backward)

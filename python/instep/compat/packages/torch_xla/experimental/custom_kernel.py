"""The Pallas kernel for attention, served by Instep's own. The other kernels raise."""

from typing import Any

import torch
from torch import Tensor

from instep._runtime import spmd

from .. import _missing

__getattr__ = _missing.only(None, __name__, _missing._NO_KERNELS)


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    sm_scale: float = 1.0,
    *,
    ab: Tensor | None = None,
    partition_spec: Any = None,
    mesh: Any = None,
) -> Tensor:
    """softmax((q @ k.mT + ab) * sm_scale) @ v, for tensors of [..., heads, tokens, features].

    A query sees only the keys of its own segment, and if `causal`, none after its own place.
    """
    _check(q, k, v, q_segment_ids, kv_segment_ids)
    q, k, v = (_divided(x, partition_spec, mesh) for x in (q, k, v))
    mask = None
    if q_segment_ids is not None and kv_segment_ids is not None:
        mask = q_segment_ids[..., None, :, None] == kv_segment_ids[..., None, None, :]
    if causal and (mask is not None or ab is not None):
        earlier = torch.ones(q.size(-2), k.size(-2), dtype=torch.bool, device=q.device).tril()
        mask, causal = earlier if mask is None else mask & earlier, False
    if ab is not None:
        bias = ab.to(torch.promote_types(q.dtype, torch.float32)) * sm_scale
        mask = bias if mask is None else bias.where(mask, -torch.inf)
    if mask is not None:
        mask = mask.expand(*q.shape[:-3], *(1, 1, *mask.shape)[-3:]).flatten(0, -4)
    queries, keys, values = (x.flatten(0, -4) for x in (q, k, v))
    output = torch.nn.functional.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=causal, scale=sm_scale
    )
    return _divided(output.unflatten(0, q.shape[:-3]), partition_spec, mesh)


def _check(q: Tensor, k: Tensor, v: Tensor, q_ids: Tensor | None, kv_ids: Tensor | None) -> None:
    if q.dim() < 4 or q.shape[:-2] != k.shape[:-2] or k.shape[:-1] != v.shape[:-1]:
        raise ValueError(
            f"flash_attention: q, k and v have the shapes {list(q.shape)}, {list(k.shape)} and "
            f"{list(v.shape)}. Make each [batch, heads, tokens, features], with one batch size and "
            "one number of heads."
        )
    found = [None if ids is None else list(ids.shape) for ids in (q_ids, kv_ids)]
    expected = [[*x.shape[:-3], x.size(-2)] for x in (q, k)]
    if found not in ([None, None], expected):
        raise ValueError(
            f"flash_attention: q_segment_ids and kv_segment_ids have the shapes {found[0]} and "
            f"{found[1]}. Pass both, as {expected[0]} and {expected[1]}, or neither."
        )


def _divided(x: Tensor, partition_spec: Any, mesh: Any) -> Tensor:
    if partition_spec is None or not spmd.is_on():
        return x
    from ..distributed import spmd as xs

    mesh = xs.get_global_mesh() if mesh is None else mesh
    if mesh is None:
        raise ValueError(
            "flash_attention: partition_spec names the axes of a mesh, and there is none. Pass "
            "mesh=, or call set_global_mesh."
        )
    return xs.mark_sharding_with_gradients(x, mesh, partition_spec)


# The schema's spelling of "causal" is torch_xla's.
_library = torch.library.Library("xla", "FRAGMENT")
_library.define("flash_attention(Tensor q, Tensor k, Tensor v, bool casual=False) -> Tensor")
_library.impl("flash_attention", flash_attention, "CompositeImplicitAutograd")

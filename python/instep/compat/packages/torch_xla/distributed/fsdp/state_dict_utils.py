"""Joins the shards that the replicas saved into the plain model's state dict."""

import glob
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from instep._runtime.mesh import Group
from instep._sharding.cutting import share_of
from instep._sharding.layout import all_of
from instep._sharding.whole import join

WRAPPED = "_fsdp_wrapped_module"


def plain_name(name: str) -> str:
    return name.replace(f"{WRAPPED}.", "")


def consolidate_sharded_state_dicts(
    state_dict_list: Sequence[dict[str, Any]], shard_metadata: dict[str, Any]
) -> dict[str, Any]:
    """`state_dict_list` is in the order of the ranks."""
    if "whole_shapes" not in shard_metadata:
        raise ValueError(
            "These shards were cut by torch_xla itself, in another layout than Instep's. "
            "Consolidate them there, and load the result before wrapping the model."
        )
    if len(state_dict_list) != shard_metadata["world_size"]:
        raise ValueError(
            f"The model was saved in {shard_metadata['world_size']} shards, "
            f"but {len(state_dict_list)} were found."
        )
    whole = dict(state_dict_list[0])
    for name, shape in shard_metadata["whole_shapes"].items():
        if name in whole:
            whole[name] = _join([state[name] for state in state_dict_list], shape)
    return {plain_name(name): value for name, value in whole.items()}


def _join(shards: list[Tensor], shape: list[int]) -> Tensor:
    cut = next(dim for dim, size in enumerate(shape) if shards[0].size(dim) != size)
    groups = (Group(tuple(range(len(shards))), rank) for rank in range(len(shards)))
    layouts = (share_of(all_of(shape), tuple(shape), cut, group)[0] for group in groups)
    return join(list(zip(shards, layouts, strict=True)))


def consolidate_sharded_model_checkpoints(
    ckpt_prefix: str, ckpt_suffix: str = "*.pth", save_path: str = "", save_model: bool = True
) -> tuple[dict[str, Any], str | None]:
    """Each file holds a "model" and its "shard_metadata". Returns the whole, and where it went."""
    saved = [torch.load(path, map_location="cpu") for path in glob.glob(ckpt_prefix + ckpt_suffix)]
    saved = [each for each in saved if "shard_metadata" in each]  # Not an earlier result.
    if not saved:
        raise FileNotFoundError(f"No shard of a model matches {ckpt_prefix + ckpt_suffix}.")
    saved.sort(key=lambda each: each["shard_metadata"]["rank"])
    ranks = [each["shard_metadata"]["rank"] for each in saved]
    if ranks != list(range(saved[0]["shard_metadata"]["world_size"])):
        raise ValueError(
            f"{ckpt_prefix + ckpt_suffix} matches the shards of ranks {ranks}, but the model needs "
            f"one from each of {saved[0]['shard_metadata']['world_size']}."
        )
    states = [each["model"] for each in saved]
    whole = consolidate_sharded_state_dicts(states, saved[0]["shard_metadata"])
    if not save_model:
        return whole, None
    path = save_path or f"{ckpt_prefix}_consolidated.pth"
    torch.save({"model": whole}, path)
    return whole, path

"""NVIDIA GPUs, through XLA's CUDA plugin."""

import itertools
import os
from pathlib import Path

from instep._runtime.platforms.place import Options, Place

VISIBLE = "CUDA_VISIBLE_DEVICES"
ABSENT = f"but this host shows no NVIDIA GPU. See what nvidia-smi says, and {VISIBLE}."


def count() -> int:
    """It leaves CUDA alone, which a fork of this process could otherwise not use."""
    if VISIBLE in os.environ:
        # CUDA's own rule: an entry such as -1 ends the list.
        entries = (entry.strip() for entry in os.environ[VISIBLE].split(","))
        return len(list(itertools.takewhile(lambda entry: entry[:1].isalnum(), entries)))
    # WSL has one file for all.
    return len(list(Path("/dev").glob("nvidia[0-9]*"))) or int(Path("/dev/dxg").exists())


def is_loaded() -> bool:
    return "/libcuda.so" in Path("/proc/self/maps").read_text(errors="replace")


def prepare(place: Place | None, has_whole_host: bool = False) -> Options:
    """The variables for memory are torch_xla's."""
    options: Options = {
        "allocator": "cuda_async" if _flag("PJRT_ALLOCATOR_CUDA_ASYNC") else "default",
        # Taking it all at once would leave none for PyTorch's own CUDA, or for a launched replica.
        "preallocate": _flag("PJRT_ALLOCATOR_PREALLOCATE"),
        "memory_fraction": memory_fraction(),
    }
    if place and not has_whole_host:
        # The others stay visible to NCCL, which reaches them directly.
        options["visible_devices"] = [place.local_ordinal if count() > 1 else 0]
    if place:
        options |= {"node_id": place.ordinal, "num_nodes": place.size}
    return options


def _flag(name: str) -> bool:
    words = os.environ.get(name) or "false"
    if words.lower() not in ("true", "false", "1", "0"):
        raise ValueError(f"{name} must be true or false, not {words!r}.")
    return words.lower() in ("true", "1")


def memory_fraction() -> float:
    """The share of a GPU's memory that a replica may use."""
    name = "PJRT_ALLOCATOR_FRACTION"
    words = os.environ.get(name) or "0.75"
    if not words.replace(".", "", 1).isdecimal() or not 0 < float(words) <= 1:
        raise ValueError(f"{name} must be a number above 0 and at most 1, not {words!r}.")
    return float(words)

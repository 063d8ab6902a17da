"""Parses JSON from a file that may be damaged, within limits that keep a refusal quick."""

import json
from typing import Any

import numpy as np

MOST_BYTES = 100_000_000  # What safetensors allows a header.
MOST_LEVELS = 256

_BLOCK_BYTES = 1 << 20


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"{size:,} bytes of JSON are over the limit of {MOST_BYTES:,}")


def parse_object(data: bytes) -> dict[str, Any]:
    _check_nesting(data)
    value = json.loads(data.decode("utf-8-sig"))
    if not isinstance(value, dict):
        raise ValueError("its JSON is not an object")
    return value


def _check_nesting(data: bytes) -> None:
    """Python's parser recurses, and under a raised recursion limit it overruns the stack."""
    codes = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quotes = level = 0
    for start in range(0, len(codes), _BLOCK_BYTES):
        block = codes[start : start + _BLOCK_BYTES]
        counts = quotes + np.cumsum(block == ord('"'))
        steps = np.isin(block, list(b"[{")).astype(np.int8) - np.isin(block, list(b"]}"))
        levels = level + np.cumsum(steps * (counts % 2 == 0))
        if levels.max() > MOST_LEVELS:
            raise ValueError(f"its JSON nests deeper than the limit of {MOST_LEVELS} levels")
        quotes, level = counts[-1], levels[-1]

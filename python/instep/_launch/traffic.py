"""A program's collectives, and what SPMD leaves whole, as `--report` and a check give them."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

_MOST_WHOLE_ARRAYS = 5


def summed(collectives: Iterable[tuple[str, int, int, str]]) -> list[dict[str, Any]]:
    """From the kind, the size of the group, the bytes and the line of each."""
    sizes = collections.defaultdict(list)
    for kind, group, size, line in collectives:
        sizes[kind, group, line].append(size)
    return [
        {"kind": kind, "group_size": group, "line": line, "count": len(each), "bytes": sum(each)}
        for (kind, group, line), each in sizes.items()
    ]


def whole_arrays(arrays: Iterable[tuple[int, str]]) -> list[dict[str, Any]]:
    counts = collections.Counter(arrays)
    return [{"what": what, "bytes": size, "count": n} for (size, what), n in counts.items()]


def lines_of(program: dict[str, Any]) -> Iterator[str]:
    for each in program["collectives"]:
        yield (
            f"{each['count']} {each['kind']} among {each['group_size']}, {size_of(each['bytes'])}, "
            f"{'for' if ' at ' in each['line'] else 'at'} {each['line']}"
        )
    whole = program["whole_arrays"]
    for each in whole[:_MOST_WHOLE_ARRAYS]:
        yield (
            f"warning: every device has all {size_of(each['bytes'])} of {each['what']}"
            + f", and of {each['count'] - 1} like it" * (each["count"] > 1)
            + ". To divide it, use mark_sharding."
        )
    if rest := whole[_MOST_WHOLE_ARRAYS:]:
        yield f"warning: and all of {sum(each['count'] for each in rest)} smaller ones"


def size_of(count: int) -> str:
    for power, unit in (40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB"):
        if count >= 1 << power:
            return f"{count / (1 << power):.2f} {unit}"
    return f"{count} B"

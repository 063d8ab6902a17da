"""Times contenders in turn, so that a machine whose speed drifts treats them alike."""

import os
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

Times = dict[str, list[float]]


def favour_peers() -> None:
    """Gives the processes that are started next the settings under which PyTorch does best."""
    # Keeps freed pages mapped, as Instep does for its own buffers.
    os.environ["MALLOC_MMAP_MAX_"] = "0"
    os.environ["MALLOC_TRIM_THRESHOLD_"] = str(1 << 40)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def processor() -> str:
    """A virtual machine's model name leaves out the generation."""
    facts = dict(re.findall(r"^(.+?)\t+: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    zens = {
        "23": "Zen 1 or 2",
        "25": "Zen 4" if "avx512f" in facts["flags"] else "Zen 3",
        "26": "Zen 5",
    }
    zen = zens.get(facts["cpu family"])
    return f"{facts['model name']} ({zen})" if zen else facts["model name"]


def interleave(contenders: Mapping[str, Callable[[], object]], rounds: int) -> Times:
    """Seconds for each call. A contender must wait for its work before it returns."""
    times: Times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(0.02)  # The last one's threads spin for a while before they sleep.
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return times


def ratios(ours: list[float], theirs: list[float]) -> list[float]:
    return [peer / own for own, peer in zip(ours, theirs, strict=True)]


def speedup(ours: list[float], theirs: list[float]) -> str:
    """The median of the rounds' ratios, and their quartiles."""
    low, middle, high = statistics.quantiles(ratios(ours, theirs), n=4, method="inclusive")
    return f"{middle:.2f}x ({low:.2f} to {high:.2f})"


def print_table(title: str, rows: list[dict[str, str]]) -> None:
    """In Markdown, without the columns that are empty."""
    columns = list(dict.fromkeys(name for row in rows for name, cell in row.items() if cell))
    if not columns:
        return
    lines = [" | ".join(row.get(name, "") for name in columns) for row in rows]
    print(f"### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    print(*(f"| {line} |" for line in lines), "", sep="\n", flush=True)

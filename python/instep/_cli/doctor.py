"""`instep doctor`: what is installed, and whether it works."""

import importlib.metadata
import platform as system
from typing import Any

import torch

from instep._base.native import VERSION, core
from instep._launch.function import launch
from instep._runtime import job, platforms
from instep._runtime.collectives import all_reduce

_DISTRIBUTIONS = {
    "cpu": ["xla-cpu-pjrt"],
    "cuda": ["jax-cuda13-pjrt", "jax-cuda12-pjrt"],
    "tpu": ["libtpu"],
}


def run(request: str | None) -> int:
    """Returns the exit status. Only the chosen plugin is loaded, and only by the replicas."""
    _say("Instep", VERSION)
    _say("PyTorch", torch.__version__)
    _say("Python", f"{system.python_version()} on {system.system()} {system.machine()}")
    for name in platforms.PLUGINS:
        _say(f"{name} plugin", _describe_plugin(name))
    try:
        platform = platforms.choose(request)
        count = min(2, platform.device_count() or 2)
        results = launch(_examine, replicas=count, platform=request)
    except (ValueError, RuntimeError) as error:
        _say("FAILED", str(error))
        return 1
    client = results[0][0]
    version = " ".join(client["version"].split())
    _say("platform", client["platform"] + f" ({version})" * (version != client["platform"]))
    _say(
        "speaks", f"PJRT {client['pjrt']}, StableHLO {client['stablehlo'] or 'of unknown version'}"
    )
    for ordinal, (own, _) in enumerate(results):
        memory = f", {own['memory_limit'] / 2**30:.1f} GiB" * bool(own["memory_limit"])
        _say(f"replica {ordinal}", "; ".join(", ".join(each) for each in own["devices"]) + memory)
    expected = [count * (count + 1) / 2] * count
    sums = [total for _, total in results]
    if sums != expected:
        _say("FAILED", f"The all-reduce gave {sums}, not {expected}.")
        return 1
    _say("all-reduce", "right on 2 replicas" if count == 2 else "right on the one device there is")
    return 0


def _examine() -> tuple[Any, float]:
    own = torch.full((4,), job.ordinal() + 1.0, device=job.device())
    total = all_reduce(own).mean().item()
    return core.describe_client(), total


def _describe_plugin(name: str) -> str:
    try:
        path = platforms.find_plugin(name)
    except ValueError as error:
        return str(error)
    count = platforms.Platform(name, path).device_count()
    devices = "" if count is None else f"; devices on this host: {count}"
    for distribution in _DISTRIBUTIONS[name]:
        for found in importlib.metadata.distributions(name=distribution):
            if path.startswith(str(found.locate_file(""))):
                return f"{distribution} {found.version}, {path}{devices}"
    return path + devices


def _say(topic: str, words: str) -> None:
    print(f"{topic:<13}{words}", flush=True)

"""Cloud TPUs, through libtpu, which learns its share of a slice from the environment."""

import contextlib
import math
import os
import socket
from collections.abc import Mapping
from pathlib import Path

from instep._runtime.platforms.place import Options, Place

VISIBLE = "TPU_VISIBLE_CHIPS"
ABSENT = "but this host has no TPU. `instep check --tpu` compiles for one without it."

_PCI_BUS = Path("/sys/bus/pci/devices")
_VENDOR = "0x1ae0"
# On the PCI bus.
_CHIPS = {
    "0x0027": "v2 or v3", "0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e",
    "0x0076": "7x",
}  # fmt: skip
# How that many of a host's chips lie.
_BOUNDS = {1: (1, 1, 1), 2: (1, 2, 1), 4: (2, 2, 1), 8: (2, 4, 1)}
# libtpu counts eight processes the other way round.
_PROCESS_BOUNDS = _BOUNDS | {8: (4, 2, 1)}

# The process that has taken its chips.
_holder: int | None = None


def count() -> int:
    return len(_visible_chips())


def refuse_if_held() -> None:
    if _holder == os.getpid():
        raise RuntimeError(
            "This process has used the TPU, and only one process can hold a chip. Launch before "
            "the first use of the device, or with threads=True."
        )


def prepare(place: Place | None, has_whole_host: bool = False) -> Options:
    """Sets the variables that libtpu reads when it is loaded."""
    global _holder
    if "7x" in attached_chips():
        raise ValueError(
            "Instep does not run on TPU 7x, whose chips are two devices that need a process each. "
            "Use v6e or earlier, or PJRT_DEVICE=CPU."
        )
    if _holder != os.getpid():
        os.environ.update(_among_peers(place, has_whole_host) if place else _alone())
        if not attached_chips():
            os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # This is no machine of the cloud's.
        # torch_xla, which also runs a process for each chip, has seen this barrier hang.
        barrier, flags = "--xla_tpu_use_enhanced_launch_barrier", os.getenv("LIBTPU_INIT_ARGS", "")
        if barrier not in flags:
            os.environ["LIBTPU_INIT_ARGS"] = f"{flags} {barrier}=false".strip()
        _holder = os.getpid()
    return {}


def _alone() -> dict[str, str]:
    """It gets all of the host's chips, for threads, and waits for no other host."""
    chips = _visible_chips()
    return {
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": _spelled(_host_bounds(len(chips), _BOUNDS)),
        VISIBLE: ",".join(chips),
    }


def _among_peers(place: Place, has_whole_host: bool) -> dict[str, str]:
    chips = _visible_chips()
    own = chips if has_whole_host else [chips[place.local_ordinal % len(chips)]]
    bounds = _bounds_of_hosts(place) if has_whole_host else _process_bounds(place)
    with socket.socket() as probe:
        probe.bind(("", 0))
        port = probe.getsockname()[1]
        host = "localhost" if place.local_size == place.size else place.address()
        # The port stays taken until all have chosen theirs.
        addresses = place.gather("tpu", f"{host}:{port}")
    return {
        "TPU_PROCESS_BOUNDS": _spelled(bounds),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": _spelled(_host_bounds(len(own), _BOUNDS)),
        VISIBLE: ",".join(own),
        "TPU_PROCESS_ADDRESSES": ",".join(addresses),
        "TPU_PROCESS_PORT": str(port),
        "CLOUD_TPU_TASK_ID": str(place.ordinal),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def _bounds_of_hosts(place: Place) -> tuple[int, ...]:
    bounds = _read_bounds("TPU_HOST_BOUNDS")
    if not bounds or math.prod(bounds) != place.size:
        raise ValueError(
            f"SPMD on {place.size} TPU hosts needs to know how they lie. Set TPU_HOST_BOUNDS on "
            "each, such as 2,2,1 for the four hosts of a 4x4 slice."
        )
    return bounds


def _process_bounds(place: Place) -> tuple[int, ...]:
    """How the job's chips lie."""
    bounds = _read_bounds("TPU_PROCESS_BOUNDS")
    if not bounds:
        hosts = _read_bounds("TPU_HOST_BOUNDS") if place.local_size < place.size else (1, 1, 1)
        if not hosts:
            raise ValueError(
                "A job on several TPU hosts needs the slice's shape. Set TPU_PROCESS_BOUNDS on "
                "each, such as 4,4,1 for a 4x4 slice."
            )
        own = _host_bounds(place.local_size, _PROCESS_BOUNDS)
        bounds = tuple(a * b for a, b in zip(hosts, own, strict=True))
    if math.prod(bounds) != place.size:
        raise ValueError(
            f"The TPU slice is {_spelled(bounds)}, which is {math.prod(bounds)} chips, but the job "
            f"has {place.size} replicas. Start one for each chip, or correct TPU_PROCESS_BOUNDS."
        )
    return bounds


def _host_bounds(chips: int, usual: Mapping[int, tuple[int, ...]]) -> tuple[int, ...]:
    whole = _read_bounds("TPU_CHIPS_PER_HOST_BOUNDS")
    if whole and math.prod(whole) == chips and whole != _BOUNDS.get(chips):
        return whole
    if chips not in _BOUNDS:
        raise ValueError(f"A host's TPU chips can be used 1, 2, 4 or 8 at a time, not {chips}.")
    return usual[chips]


def _read_bounds(name: str) -> tuple[int, ...] | None:
    if not (words := os.environ.get(name)):
        return None
    sizes = words.split(",")
    if len(sizes) != 3 or not all(size.isdecimal() for size in sizes):
        raise ValueError(f"{name} must be three sizes, such as 2,2,1, not {words!r}.")
    return tuple(map(int, sizes))


def _spelled(bounds: tuple[int, ...]) -> str:
    return ",".join(map(str, bounds))


def _visible_chips() -> list[str]:
    chosen = os.environ.get(VISIBLE)
    return chosen.split(",") if chosen else [str(chip) for chip in range(len(attached_chips()))]


def attached_chips() -> list[str]:
    """The generation of each."""
    found = []
    for device in _PCI_BUS.glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "device"))
            if vendor == _VENDOR and kind in _CHIPS:
                found.append(_CHIPS[kind])
    return found

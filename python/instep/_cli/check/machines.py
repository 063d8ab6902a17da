"""From the name of some accelerators to what their plugin must be told to compile for them."""

import dataclasses
import math
import os
import re
from dataclasses import dataclass
from typing import Protocol

from instep._base.native import core
from instep._cli.check import chips
from instep._runtime.platforms import cuda, find_plugin

_MOST_CHIPS = 1 << 14
# For what no program's figures hold: fragmentation, other programs' code, and the next batch.
MARGIN = 0.05


@dataclass(frozen=True)
class Slice:
    name: str
    platform: str
    devices: int
    kind: str
    device_bytes: int
    # What a program may take of those.
    usable_bytes: int
    # None for a chip that is newer than the table.
    peaks: chips.Peaks | None
    # An NVIDIA GPU's major compute capability, or 0.
    capability: int = 0


class Machine(Protocol):
    # XLA's, beside those of a real run.
    flags: dict[str, bool | int | str]

    def open(self, logs: str) -> tuple[core.Topology, Slice]:
        """In the compiler's process. Raises ValueError or RuntimeError."""


class Tpus:
    _EXAMPLES = "Name a generation and a shape, such as v5e:2x4, v6e:8x8 or v5p:2x2x4."

    def __init__(self, name: str) -> None:
        generation, _, count = name.replace("v5litepod", "v5e").partition("-")
        # The shapes behind Cloud's names for such slices, such as v5e-8.
        shapes = {str(a * b): f"{a}x{b}" for a in (1, 2, 4, 8, 16) for b in (a, min(2 * a, 16))}
        if generation in ("v5e", "v6e") and count in shapes:
            raise ValueError(f"Name {name} by its shape: {generation}:{shapes[count]}.")
        found = re.fullmatch(r"(\w+):(\d{1,3}(?:x\d{1,3}){1,2})", name, re.ASCII)
        if not found or math.prod(map(int, found[2].split("x"))) > _MOST_CHIPS:
            raise ValueError(f"{name!r} is not a TPU slice. {self._EXAMPLES}")
        self.flags: dict[str, bool | int | str] = {}
        self._name, self._generation = name, found[1]
        self._library = find_plugin("tpu")

    def open(self, logs: str) -> tuple[core.Topology, Slice]:
        for variable in list(os.environ):
            if variable.startswith(("TPU_", "MEGASCALE_")):
                del os.environ[variable]
        os.environ.update(
            # Without these four, libtpu asks a cloud's metadata server what machine this is. What
            # they describe has no bearing on the slice that it compiles for.
            TPU_SKIP_MDS_QUERY="1",
            TPU_WORKER_HOSTNAMES="localhost",
            TPU_WORKER_ID="0",
            TPU_ACCELERATOR_TYPE="v5litepod-8",
            # It then takes no lock, so a check can run beside a job or another check.
            ALLOW_MULTIPLE_LIBTPU_LOAD="1",
            TPU_LOG_DIR=logs,
        )
        # A real v4 chip joins its two cores into one device. Later ones need not be told.
        options = {"chip_config_name": "megacore"} if self._generation == "v4" else {}
        try:
            topology = core.Topology(self._library, self._name, options)
        except ValueError as error:
            raise ValueError(
                f"libtpu knows no slice {self._name}: {str(error).rstrip('.')}. {self._EXAMPLES}"
            ) from None
        count, kind, memory = (
            topology.device_count(),
            topology.device_kind(),
            topology.device_memory(),
        )
        usable, peaks = int(memory * (1 - MARGIN)), chips.TPUS.get(self._generation)
        return topology, Slice(self._name, "tpu", count, kind, memory, usable, peaks)


class Gpus:
    def __init__(self, name: str) -> None:
        found = re.fullmatch(r"([\w-]+)(?::([1-9]\d{0,4}))?", name.lower(), re.ASCII)
        if not found or found[1] not in chips.GPUS:
            raise ValueError(
                f"{name!r} names no GPUs. Give a model and a count, such as h100:8. The models are "
                f"{', '.join(chips.GPUS)}."
            )
        self._gpu, count = chips.GPUS[found[1]], int(found[2] or 1)
        self._hosts = math.ceil(count / chips.GPUS_ON_A_HOST)
        if count % self._hosts or count > _MOST_CHIPS:
            raise ValueError(
                f"{count} GPUs do not divide among hosts of up to {chips.GPUS_ON_A_HOST}, or are "
                f"more than {_MOST_CHIPS}. Name a multiple of {chips.GPUS_ON_A_HOST}."
            )
        # Tuning times kernels on the chip.
        self.flags: dict[str, bool | int | str] = {"xla_gpu_autotune_level": 0}
        self._library = find_plugin("cuda", extra="gpu-check")
        memory, peaks = int(self._gpu.gibibytes * 2**30), self._gpu.peaks
        if self._hosts > 1:
            peaks = dataclasses.replace(
                peaks, links=min(peaks.links, chips.NETWORK * count / self._hosts)
            )
        usable = int(memory * cuda.memory_fraction() * (1 - MARGIN))
        self._slice = Slice(
            f"{found[1]}:{count}",
            "cuda",
            count,
            self._gpu.kind,
            memory,
            usable,
            peaks,
            self._gpu.major,
        )

    def open(self, logs: str) -> tuple[core.Topology, Slice]:
        # It would tune on a GPU that is here, which may be another model, or busy.
        os.environ.update(CUDA_VISIBLE_DEVICES="", TMPDIR=logs)
        shape = f"1x{self._hosts}x{self._slice.devices // self._hosts}"
        options = {"target_config": self._gpu.target_config(), "topology": shape}
        return core.Topology(self._library, "", options), self._slice

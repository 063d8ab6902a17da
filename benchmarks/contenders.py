"""Starts each contender in a process of its own, in the environment that it needs."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
# The contender that only multiplies and adds.
PEAK = "the peak"
# Each has an environment of its own, since its requirements conflict with Instep's.
INSTALLATION = {
    "JAX": "python3 -m venv {0} && {0}/bin/pip install jax",
    "torch_xla": "micromamba create -p {0} -c conda-forge python=3.11 pytorch-cpu=2.9 numpy pip"
    " && {0}/bin/pip install torch-xla==2.9.0",
}


@dataclass(frozen=True)
class Setup:
    cores: list[int]
    # Holds the compile caches, and the arrays for JAX.
    folder: Path
    # Where the environments of INSTALLATION are.
    peers: Path
    platform: str = "cpu"
    # The device of eager and of torch.compile.
    beside: str = "cpu"
    precision: str = "float32"
    # The script of the contenders that use PyTorch, and what else they find in their environment.
    worker: str = "torch_worker.py"
    variables: dict[str, Any] = field(default_factory=dict)

    def environment_of(self, contender: str) -> Path:
        return self.peers / contender.lower()

    def is_installed(self, contender: str) -> bool:
        return contender not in INSTALLATION or self.environment_of(contender).is_dir()


def export_for_jax(name: str, path: Path) -> None:
    """Saves the batch and the weights, laid out as JAX's libraries have them."""
    import numpy as np
    from torch import nn

    from gpt import SIZES
    from stock_models import WithLabels
    from workloads import build

    model, batch = build(name)
    model = model.model if isinstance(model, WithLabels) else model
    arrays = {}
    for key, parameter in model.named_parameters():
        owner = model.get_submodule(key.rpartition(".")[0])
        array = parameter.detach().numpy()
        if isinstance(owner, nn.Linear | nn.Conv2d) and array.ndim > 1:
            array = array.transpose(*range(2, array.ndim), 1, 0)
        arrays[key] = array
    if name in SIZES:
        arrays["heads"] = SIZES[name].heads
    elif hasattr(model.config, "n_head"):
        arrays["heads"] = model.config.n_head
    np.savez(path, *(x.numpy() for x in batch), **arrays)


def invocation(contender: str, model: str, setup: Setup) -> tuple[list[Any], dict[str, Any]]:
    """The command, and what it adds to the environment."""
    home = setup.environment_of(contender)
    variables = {
        "OMP_NUM_THREADS": len(setup.cores),
        "PJRT_DEVICE": setup.platform.upper(),
        "PEERS_DEVICE": setup.beside,
        "PRECISION": setup.precision,
        "INSTEP_CACHE": setup.folder / "instep",
        "TORCHINDUCTOR_CACHE_DIR": setup.folder / "inductor",
        **setup.variables,
    }
    if contender == PEAK:
        program = setup.folder / "peak"
        flags = "-std=c++20", "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"
        subprocess.run(
            [os.getenv("CXX", "c++"), *flags, HERE / "peak.cpp", "-o", program], check=True
        )
        return [program], variables
    if contender == "JAX":
        arrays = setup.folder / f"{model}.npz"
        if not arrays.exists():
            export_for_jax(model, arrays)
        command = [home / "bin/python", HERE / "jax_worker.py", model, arrays]
        return command, variables | {"JAX_PLATFORMS": "cpu"}
    arguments = [HERE / setup.worker, contender, model]
    if contender != "torch_xla":
        return [sys.executable, *arguments], variables
    # It would ask a cloud's metadata server for a TPU, so it gets no network.
    offline = ["unshare", "-n"] + (["--map-root-user"] if os.geteuid() != 0 else [])
    variables |= {"TPU_SKIP_MDS_QUERY": 1, "LD_LIBRARY_PATH": home / "lib"}
    return [*offline, home / "bin/python", *arguments], variables


class Contender:
    """A worker process, which builds its model at once and trains when asked."""

    def __init__(self, name: str, model: str, setup: Setup) -> None:
        self.name = name
        command, variables = invocation(name, model, setup)
        reading, writing = os.pipe()
        variables["REPLY_PIPE"] = writing
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            ["taskset", "--cpu-list", ",".join(map(str, setup.cores)), *command],
            env=os.environ | {key: str(value) for key, value in variables.items()},
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[writing],
            text=True,
        )
        os.close(writing)
        self._replies = os.fdopen(reading)

    def reply(self) -> dict[str, float]:
        """The first, which is empty, says that the model is built."""
        if line := self._replies.readline():
            return json.loads(line)
        self._log.seek(0)
        raise RuntimeError(f"{self.name} failed:\n{self._log.read()}")

    def ask(self, steps: int) -> None:
        print(steps, file=self._process.stdin, flush=True)

    def train(self, steps: int) -> dict[str, float]:
        self.ask(steps)
        return self.reply()

    def move_to(self, cores: list[int]) -> None:
        for thread in Path(f"/proc/{self._process.pid}/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._replies.close()
        self._log.close()

"""The API of torch_xla 2.9, on Instep. docs/torch-xla.md lists the differences."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from instep._runtime import job

from . import _XLAC, _missing, _narrowing, experimental, runtime
from ._steps import sync
from .core import xla_model
from .distributed import xla_backend, xla_multiprocessing  # noqa: F401

__version__ = "2.9.0"

__all__ = [
    "_XLAC",
    "compile",
    "device",
    "device_count",
    "devices",
    "experimental",
    "launch",
    "manual_seed",
    "real_devices",
    "runtime",
    "set_custom_compile_options",
    "step",
    "sync",
]


def device(index: int | None = None) -> torch.device:
    return xla_model.xla_device(index)


def devices() -> list[torch.device]:
    return [device()]


def real_devices() -> list[str]:
    return xla_model.xla_real_devices()


def device_count() -> int:
    return runtime.addressable_device_count()


def manual_seed(seed: int, device: Any = None) -> None:
    xla_model.set_rng_state(seed, device)


def launch(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    """Calls `fn(index, *args)` on every replica."""
    if dist.is_torchelastic_launched():
        fn(job.local_ordinal(), *args)
    else:
        count = 1 if debug_single_process else None
        xla_multiprocessing.spawn(fn, args, count, start_method=start_method)


def compile(
    f: Callable[..., Any] | None = None,
    full_graph: bool | None = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    custom_compile_options: dict[str, Any] | None = None,
) -> Any:
    """Makes a function, or a `with` block, a step of its own."""
    set_custom_compile_options(custom_compile_options or {})
    label = name or getattr(f, "__name__", "The compiled block")
    graphs = 0

    @contextlib.contextmanager
    def own_step() -> Iterator[None]:
        nonlocal graphs
        sync()
        before = job.metrics()
        yield
        sync()
        after = job.metrics()
        if full_graph and after["executions"] > before["executions"] + 1:
            raise RuntimeError(
                f"{label} has full_graph=True, but ran as several programs. A read of a value, an "
                "op that falls back to the CPU and optimizer.step() each end a step."
            )
        graphs += after["compilations"] > before["compilations"]
        if max_different_graphs is not None and graphs > max_different_graphs:
            raise RuntimeError(
                f"{label} has compiled {graphs} times, over its max_different_graphs of "
                f"{max_different_graphs}. Pad its inputs to fewer shapes."
            )

    return own_step() if f is None else own_step()(f)


def step() -> Any:
    return compile()


def set_custom_compile_options(options: dict[str, Any]) -> None:
    if options:
        raise _missing.refusal("A custom compile option", "Set XLA_FLAGS instead.")


__getattr__ = _missing.only(
    ("save_as_stablehlo", "save_torch_model_as_stablehlo"), __name__, _missing.SEE_DUMP
)
_missing.install(__name__)
_narrowing.follow_environment()
runtime.is_spmd()  # XLA_USE_SPMD takes effect here, before anything counts the replicas.

"""What Instep lacks. It can be imported, and raises when it is used."""

import functools
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any, NoReturn

from instep._base.user_code import warn_at_users_line

SEE_DUMP = "To see each program's StableHLO, set INSTEP_DUMP to a folder."
_NO_KERNELS = (
    "Instep runs no Pallas or JAX kernels. Write it in PyTorch ops; for attention, call "
    "torch.nn.functional.scaled_dot_product_attention."
)
_USE_PYTORCH = "Write it in PyTorch ops and Python loops, which Instep compiles as one step."

# Each stands for its submodules too.
_ADVICE = {
    "distributed.data_parallel": "Use torch_xla.launch.",
    "core.xla_builder": _USE_PYTORCH,
    "core.xla_op_registry": _USE_PYTORCH,
    "stablehlo": SEE_DUMP,
    "experimental.pallas_kernels": _NO_KERNELS,
    "experimental.splash_attention": _NO_KERNELS,
    "experimental.assume_pure": "Use torch.compile(backend='instep'), which records a graph once.",
    "experimental.fori_loop": _USE_PYTORCH,
    "experimental.gradient_accumulation": "Loop over the micro-batches, under instep.no_sync.",
    "experimental.pjrt": "Use torch_xla.runtime and torch_xla.core.xla_model.",
}


@functools.cache
def say_once(words: str) -> None:
    """For a result that stays as wrong as torch_xla's, because programs make up for it."""
    warn_at_users_line(words)


def refusal(what: str, advice: str) -> NotImplementedError:
    return NotImplementedError(f"{what} is not part of Instep's torch_xla. {advice}")


class _StandIn(type):
    """A class, so that `isinstance` and annotations work on it."""

    advice: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(f"{cls.__module__}.{cls.__name__}", cls.advice)

    def __getattr__(cls, name: str) -> Any:
        return only(None, f"{cls.__module__}.{cls.__name__}", cls.advice)(name)


def only(names: Collection[str] | None, module: str, advice: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which gives stand-ins for `names`, or for every public name."""

    def stand_in(name: str) -> Any:
        if name.startswith("_") or (names is not None and name not in names):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _StandIn(name, (), {"advice": advice, "__module__": module})

    return stand_in


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, package: str) -> None:
        self._advice = {f"{package}.{name}.": advice for name, advice in _ADVICE.items()}

    def _advice_on(self, name: str) -> str | None:
        found = (text for prefix, text in self._advice.items() if f"{name}.".startswith(prefix))
        return next(found, None)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if self._advice_on(name) is None:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        vars(module)["__getattr__"] = only(None, name, self._advice_on(name) or "")


def install(package: str) -> None:
    sys.meta_path.append(_Finder(package))

"""Replaces a function of another package, if that is still the function that we know."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from instep._base.user_code import is_users_file
from instep._patches.imports import after_import


@dataclass(frozen=True)
class Patch:
    # Such as "torch.optim.optimizer:Optimizer.add_param_group".
    target: str
    # Those of its parameters that the replacement relies on, in their order.
    parameters: str
    # It is called with the original, and then with the original's arguments.
    replacement: Callable[..., Any]
    reason: str

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    def place_in(self, module: ModuleType) -> tuple[Any, str]:
        """What holds the target, and its name there."""
        *owners, name = self.target.partition(":")[2].split(".")
        owner: Any = module
        for part in owners:
            owner = getattr(owner, part, None)
        return owner, name

    def apply_to(self, module: ModuleType) -> tuple[Any, Any]:
        """Returns the original, and what now stands for it."""
        owner, name = self.place_in(module)
        found: Any = getattr(owner, name, None)
        original: Any = found.fget if isinstance(found, property) else found
        self._check(original)
        replacement = self.replacement

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        # Pickle finds a function by these, and the original's may name another place.
        patched.__qualname__, patched.__module__ = self.target.partition(":")[2], self.module
        # TorchScript would compile the original's source among this module's names.
        vars(patched)["__prepare_scriptable__"] = lambda: original
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
        member: Any = found.getter(patched) if isinstance(found, property) else patched
        setattr(owner, name, staticmethod(member) if is_static else member)
        return original, patched

    def _check(self, original: Any) -> None:
        wanted = self.parameters.split()
        taken = inspect.signature(original).parameters if callable(original) and wanted else ()
        if callable(original) and [each for each in taken if each in wanted] == wanted:
            return
        package = self.module.partition(".")[0]
        version = getattr(sys.modules[package], "__version__", "")
        # Not ImportError, which callers take to mean that an optional package is absent.
        raise RuntimeError(
            f"Instep must patch {self.target}({', '.join(wanted)}), and {package} {version} has no "
            f"such function. {self.reason} Upgrade instep, or install the version of {package} "
            "that docs/building.md in its source names."
        )


def apply(patches: Iterable[Patch]) -> None:
    """Each takes effect now, or else as its module is imported."""
    # By the id of the original, which the patch keeps alive.
    functions: dict[int, Any] = {}

    def apply_one(patch: Patch, module: ModuleType) -> None:
        owner, name = patch.place_in(module)
        if not hasattr(owner, name) and is_users_file(getattr(module, "__file__", None) or ""):
            return  # The user's own module of that name, such as a kernels.py.
        original, patched = patch.apply_to(module)
        if owner is module:
            functions[id(original)] = patched

    for patch in patches:
        after_import(patch.module, functools.partial(apply_one, patch))
    _replace_imported(functions)


def _replace_imported(functions: dict[int, Any]) -> None:
    """For modules that have already said `from torch.nn.utils import clip_grad_value_`."""
    for module in list(sys.modules.values()) if functions else ():
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # This wakes no lazy module.
            if not functions.keys().isdisjoint(map(id, names.values())):
                names.update({k: functions[id(x)] for k, x in names.items() if id(x) in functions})

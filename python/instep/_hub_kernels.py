"""Lets pretrained Transformers models change mode on the device.

At each `train()` and `eval()`, such a model asks the `kernels` package for kernels that suit its
device, and that package raises for a device that it does not know. Admitted, `xla` has no kernels,
so the model keeps its plain PyTorch layers.
"""

import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

_PACKAGE = "kernels"


def install() -> None:
    if _PACKAGE in sys.modules:
        _admit_xla(sys.modules[_PACKAGE])
    else:
        sys.meta_path.insert(0, _AfterImport())  # Importing it here would slow every start.


def _admit_xla(package: ModuleType) -> None:
    home: Any = sys.modules.get(getattr(getattr(package, "kernelize", None), "__module__", ""))
    if validate := getattr(home, "_validate_device_type", None):
        home._validate_device_type = lambda kind: None if kind == "xla" else validate(kind)


class _AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == _PACKAGE and importlib.machinery.PathFinder.find_spec(
            name, path, target
        )
        if not spec or not spec.loader:
            return None
        execute = spec.loader.exec_module

        def execute_and_admit(module: ModuleType) -> None:
            execute(module)
            _admit_xla(module)

        spec.loader.exec_module = execute_and_admit
        return spec

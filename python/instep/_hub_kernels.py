"""Lets pretrained Transformers models change mode on the device.

At each `train()` and `eval()`, such a model asks the `kernels` package for kernels that suit its
device, and that package raises for a device that it does not know. Admitted, `xla` has no kernels,
so the model keeps its plain PyTorch layers.
"""

import sys
from types import ModuleType
from typing import Any

from instep._imports import after_import


def install() -> None:
    after_import("kernels", _admit_xla)


def _admit_xla(package: ModuleType) -> None:
    home: Any = sys.modules.get(getattr(getattr(package, "kernelize", None), "__module__", ""))
    if validate := getattr(home, "_validate_device_type", None):
        home._validate_device_type = lambda kind: None if kind == "xla" else validate(kind)

"""Importing this refuses another PyTorch than the extension's, which would crash as it loaded."""

import re

import torch

from instep._built_for import TORCH

# What follows the three numbers, such as "+cpu" or "a0", is not in PyTorch's headers.
if re.findall(r"\d+", torch.__version__)[:3] != TORCH.split("."):
    raise ImportError(
        f"Instep was built for PyTorch {TORCH}, but this is PyTorch {torch.__version__}. Either "
        f"run `pip install torch=={TORCH}`, or build Instep for this PyTorch as docs/building.md "
        "in its source says: `pip install --no-build-isolation --no-deps --force-reinstall .`"
    )

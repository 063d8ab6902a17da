"""Loads the C++ core."""

from instep._base import pytorch_version  # noqa: F401  The extension links to what this loads.

# isort: split
import instep._C as core  # noqa: N811

__all__ = ["VERSION", "core"]

VERSION: str = core.version

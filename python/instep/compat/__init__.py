"""Importing this makes `torch_xla` importable, as a layer over Instep. `instep run` imports it.

The package and its version record lie in a folder that joins `sys.path` only now, so a process that
does not ask sees no torch_xla. Those that `multiprocessing` or Instep starts from this one inherit
it. Others, such as a `subprocess`, must ask for themselves.
"""

import os
import sys
import warnings

from instep.compat import _accelerate

# The record is an egg-info file, because a wheel would leave a dist-info folder out.
_PACKAGES = os.path.join(os.path.dirname(__file__), "packages")
# Modules that look for torch_xla once, as they are imported.
_DECIDE_AT_IMPORT = (
    "accelerate",
    "lightning",
    "pytorch_lightning",
    "transformers.utils.import_utils",
)


def _activate() -> None:
    if _PACKAGES in sys.path:
        return
    if "torch_xla" in sys.modules:
        raise ImportError(
            "Another torch_xla is already imported, and two cannot share the xla device. "
            "Import instep.compat first."
        )
    if early := [name.partition(".")[0] for name in _DECIDE_AT_IMPORT if name in sys.modules]:
        warnings.warn(
            f"{early[0]} was imported before instep.compat, and may have concluded that there is "
            "no torch_xla. Import instep.compat first, or start the script with `instep run`.",
            stacklevel=3,
        )
    sys.path.insert(1, _PACKAGES)  # The first entry is the script's own folder.
    _accelerate.install()


_activate()

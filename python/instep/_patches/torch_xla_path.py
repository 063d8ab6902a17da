"""Makes `torch_xla` importable, by putting its folder on `sys.path`."""

import os
import sys

from instep._base.user_code import PACKAGE_FOLDER

# Its version record is an egg-info file, because a wheel would leave a dist-info folder out.
_FOLDER = os.path.join(PACKAGE_FOLDER, "compat", "packages")
# Modules that look for torch_xla once, as they are imported.
_DECIDE_AT_IMPORT = (
    "accelerate",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "transformers.modeling_utils",
    "transformers.training_args",
)


def offer_torch_xla() -> None:
    if _FOLDER in sys.path:
        return
    if "torch_xla" in sys.modules:
        raise ImportError(
            "Another torch_xla is already imported, and two cannot share the xla device. "
            "Import instep.compat first."
        )
    if early := [name.partition(".")[0] for name in _DECIDE_AT_IMPORT if name in sys.modules]:
        raise ImportError(
            f"{early[0]} was imported before instep.compat, and has concluded that there is no "
            "torch_xla, so it would train on the CPU. Import instep.compat first, or start the "
            "script with `instep run`."
        )
    sys.path.insert(1, _FOLDER)  # The first entry is the script's own folder.

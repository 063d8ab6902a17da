"""Loads the C++ core, and points it at the plugin."""

import importlib.util
import os
import site
import sysconfig
from pathlib import Path

import torch  # The extension links to libraries that this import loads.

from instep import _C as core  # noqa: N811

__all__ = ["VERSION", "check_platform", "core", "installed_package_of", "is_users_file"]

VERSION: str = core.version


def check_platform(platform: str | None) -> None:
    """Refuses a platform that this build cannot run, so that nobody gets the CPU in its place."""
    chosen = platform or os.environ.get("PJRT_DEVICE") or "cpu"
    if chosen.lower() != "cpu":
        source = "The platform" if platform else "PJRT_DEVICE"
        raise ValueError(f'{source} is "{chosen}", but this version of Instep runs on "cpu" only.')


def _cpu_plugin() -> Path:
    try:
        package = importlib.util.find_spec("xla_plugins.xla_cpu_pjrt")
    except ModuleNotFoundError:
        package = None
    if package is None or package.origin is None:
        raise ImportError("Instep needs XLA's CPU plugin: pip install xla-cpu-pjrt==0.0.1")
    return Path(package.origin).with_name("xla_cpu_pjrt.so")


def _library_folders() -> list[str]:
    """Where code that is not the user's lives. Errors name the first line outside these."""
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    folders += [os.path.dirname(__file__), os.path.dirname(torch.__file__)]
    return ["<frozen ", *(os.path.join(folder, "") for folder in folders)]


_LIBRARY_FOLDERS = tuple(_library_folders())


def is_users_file(path: str) -> bool:
    return not path.startswith(_LIBRARY_FOLDERS)


def installed_package_of(path: str) -> str | None:
    """How the paths of this file's top-level package start. None for PyTorch and Instep."""
    folder = max(filter(path.startswith, _LIBRARY_FOLDERS), key=len, default="")
    if os.path.dirname(folder) not in (site.getusersitepackages(), *site.getsitepackages()):
        return None
    name, separator, _ = path.removeprefix(folder).partition(os.sep)
    return folder + name + separator


# Nobody can look up a line of "<string>", which is generated code or a replica's start-up.
core.install_python_host([*_LIBRARY_FOLDERS, "<string>"])
core.initialize(str(_cpu_plugin()))

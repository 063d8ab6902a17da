"""Tells the user's code from that of libraries."""

import os
import site
import sys
import sysconfig
import traceback
import warnings

import torch

from instep._base.activities import current_activity
from instep._base.native import core

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))


def _library_folders() -> list[str]:
    """Where code that is not the user's lives. Errors name the first line outside these."""
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    folders += [PACKAGE_FOLDER, os.path.dirname(torch.__file__)]
    return ["<frozen ", *(os.path.join(folder, "") for folder in folders)]


_LIBRARY_FOLDERS = tuple(_library_folders())


def is_users_file(path: str) -> bool:
    return not path.startswith(_LIBRARY_FOLDERS)


def users_line() -> str:
    """The innermost one on this thread's stack, such as "train.py:12"."""
    for frame, number in traceback.walk_stack(None):
        if is_users_file(path := frame.f_code.co_filename) and path != "<string>":
            return f"{path}:{number}"
    return "an unknown line"


def warn_at_users_line(words: str) -> None:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    warnings.warn(
        words, stacklevel=next((i for i, x in enumerate(files, 1) if is_users_file(x)), 1)
    )


def installed_package_of(path: str) -> str | None:
    """How the paths of this file's top-level package start. None for PyTorch and Instep."""
    folder = max(filter(path.startswith, _LIBRARY_FOLDERS), key=len, default="")
    if os.path.dirname(folder) not in (site.getusersitepackages(), *site.getsitepackages()):
        return None
    name, separator, _ = path.removeprefix(folder).partition(os.sep)
    return folder + name + separator


def install() -> None:
    # Nobody can look up a line of "<string>", which is generated code or a replica's start-up.
    core.install_python_host([*_LIBRARY_FOLDERS, "<string>"], current_activity)

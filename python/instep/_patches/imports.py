"""Acts on a module once it is imported, where importing it ourselves would slow every start."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_actions: dict[str, list[Callable[[ModuleType], None]]] = {}
# Modules that were themselves importing Instep. They are acted on at the next import after theirs.
_unfinished: set[str] = set()


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules and not _is_running(name):
        action(sys.modules[name])
        return
    if not _actions:
        sys.meta_path.insert(0, _Finder())
    _actions.setdefault(name, []).append(action)
    if name in sys.modules:
        _unfinished.add(name)


def _is_running(name: str) -> bool:
    return getattr(sys.modules[name].__spec__, "_initializing", False)


def _act_on(module: ModuleType) -> None:
    for action in _actions[module.__name__]:
        action(module)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        for earlier in [x for x in _unfinished if x in sys.modules and not _is_running(x)]:
            _unfinished.discard(earlier)
            _act_on(sys.modules[earlier])
        spec: Any = name in _actions and importlib.machinery.PathFinder.find_spec(
            name, path, target
        )
        if not spec or not spec.loader:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            _act_on(module)

        spec.loader.exec_module = execute_and_act
        return spec

"""Which saves are this run's own, to remove or replace: those that it wrote, or goes on from.

A run lasts as long as its model or its optimizer, since one process may train several in turn.
"""

import os
import threading
import uuid
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from instep._checkpoint.tensor_file import Location
from instep._runtime import job

# By the process, the replica and the path.
_Runs = dict[tuple[int, int, str], "Run"]

_of_objects: weakref.WeakKeyDictionary[Any, _Runs] = weakref.WeakKeyDictionary()
# For saves and loads that have no model and no optimizer.
_of_process: _Runs = {}
_lock = threading.RLock()


@dataclass(frozen=True)
class Run:
    id: str
    # For each earlier run, the number of its last save that led to this one. A file's is 0.
    continues: Mapping[str, int]

    @staticmethod
    def at(location: Location, given: Mapping[str, Any]) -> "Run":
        """That of the objects that are being saved."""
        key, tables = _key(location), _tables_of(given)
        known = next((table[key] for table in tables if key in table), None)
        earlier = _of_process.get(key)
        run = known or Run(uuid.uuid4().hex, earlier.continues if earlier else {})
        for table in tables:
            table[key] = run
        return run

    @staticmethod
    def of(fields: Mapping[str, Any]) -> "Run":
        """The run that wrote a manifest or a record. Format 1 knows only one."""
        identity, continues = fields.get("run", ""), fields.get("continues", {})
        numbers = continues.values() if isinstance(continues, dict) else [None]
        if not isinstance(identity, str) or not all(type(each) is int for each in numbers):
            raise ValueError("its run is unreadable")
        return Run(identity, continues)

    @property
    def fields(self) -> dict[str, Any]:
        return {"run": self.id, "continues": self.continues}

    def owns(self, writer: "Run", number: int = 0) -> bool:
        return writer.id == self.id or number <= self.continues.get(writer.id, -1)


def go_on_from(location: Location, given: Mapping[str, Any], writer: Run, number: int = 0) -> None:
    """For the objects that have been loaded."""
    run = Run(Run.at(location, given).id, {**writer.continues, writer.id: number})
    for table in _tables_of(given):
        table[_key(location)] = run


def _key(location: Location) -> tuple[int, int, str]:
    return os.getpid(), job.ordinal(), location.canonical


def _tables_of(given: Mapping[str, Any]) -> list[_Runs]:
    trained = (each for each in given.values() if isinstance(each, nn.Module | Optimizer))
    with _lock:
        return [_of_objects.setdefault(each, {}) for each in trained] or [_of_process]

"""Which saves are this run's own, to remove or replace: those that it wrote, or goes on from."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from instep import _job
from instep._tensor_file import Location

_ids: dict[tuple[int, int], str] = {}
_continued: dict[str, dict[str, int]] = {}


@dataclass(frozen=True)
class Run:
    id: str
    # For each earlier run, the number of its last save that led to this one. A file's is 0.
    continues: Mapping[str, int]

    @staticmethod
    def at(location: Location) -> "Run":
        identity = _ids.setdefault((os.getpid(), _job.ordinal()), uuid.uuid4().hex)
        return Run(identity, _continued.get(location.canonical, {}))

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


def go_on_from(location: Location, writer: Run, number: int = 0) -> None:
    _continued[location.canonical] = {**writer.continues, writer.id: number}

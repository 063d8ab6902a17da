"""A loader's place in its epoch."""

from dataclasses import dataclass
from typing import Any

from instep._data.draws import States


@dataclass
class Epoch:
    # The random states that drew its order, once they have.
    start: States | None = None
    # The samples of all ranks if they are dealt by index, or else the steps.
    taken: int = 0
    # A digest of its first keys, if they are dealt.
    order: int | None = None

    def finish(self) -> None:
        self.start, self.taken, self.order = None, 0, None

    def state_dict(self) -> dict[str, Any]:
        if self.start is None:
            return {"taken": self.taken, "start": None}
        host = {key: state for key, state in self.start.items() if isinstance(key, str)}
        own = [state for key, state in self.start.items() if isinstance(key, int)]
        return {
            "taken": self.taken,
            "order": self.order,
            "start": {"host": host, "generators": own},
        }

    @staticmethod
    def of(state: dict[str, Any]) -> "Epoch":
        start = state["start"]
        states = start and start["host"] | dict(enumerate(start["generators"]))
        return Epoch(states, state["taken"], state.get("order"))

"""A loader's place in its epoch."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from instep import _host_random, _job
from instep._collectives import barrier


@dataclass
class Epoch:
    # The random state that drew its order, once it has.
    start: dict[str, Any] | None = None
    # The samples of all ranks if they are dealt, or else this replica's batches.
    taken: int = 0
    # The samples of each step that has been dealt, and that the loader has yet to yield.
    ahead: deque[int] = field(default_factory=deque)


class Position:
    def __init__(self, source: Iterable[Any]) -> None:
        batch_sampler = getattr(source, "batch_sampler", None)
        owners = source, getattr(source, "sampler", None), getattr(batch_sampler, "sampler", None)
        generators = (getattr(owner, "generator", None) for owner in (*owners, batch_sampler))
        self._generators = [each for each in generators if isinstance(each, torch.Generator)]
        self.epoch = Epoch()
        self._was_loaded = False

    def open_epoch(self) -> Epoch:
        if not self._was_loaded:
            self.epoch = Epoch()
        self._was_loaded = False
        return self.epoch

    @contextlib.contextmanager
    def at_start(self, epoch: Epoch) -> Iterator[None]:
        """Notes the random state as an epoch draws its order, or goes back to it on resuming."""
        if _job.is_thread_replica():
            barrier()  # Threads share the host's generators, and each has just drawn from them.
        if epoch.start is None:
            epoch.start = {"host": _host_random.get_state(), "generators": self._get_generators()}
            yield
        else:
            self._set_generators(epoch.start["generators"])
            with _host_random.rewound_to(epoch.start["host"]):
                yield

    def state_dict(self) -> dict[str, Any]:
        epoch = self.epoch
        return {"taken": epoch.taken, "start": epoch.start, "generators": self._get_generators()}

    def check_state(self, state: dict[str, Any]) -> None:
        if len(state["generators"]) != len(self._generators):
            raise ValueError(
                "The loader must be given the generators that the saved one was given."
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._was_loaded = Epoch(state["start"], state["taken"]), True
        self._set_generators(state["generators"])

    def _get_generators(self) -> list[bytes]:
        return [_host_random.to_bytes(each.get_state()) for each in self._generators]

    def _set_generators(self, states: list[bytes]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(_host_random.from_bytes(state))

"""Keeps what loading draws at random from putting the replicas' generators out of step.

An epoch opens on the real generators, as in eager PyTorch, and those that were equal before it are
equal after it. All later draws come from private streams, which follow from the opening's state.
"""

import contextlib
import hashlib
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from instep._runtime import host_random, job
from instep._runtime.collectives import gather_objects

T = TypeVar("T")

# By the name of a host's generator, or by the place of one of the source's own.
States = dict[Any, Any]

# Replicas that are threads share the host's generators.
_lock = threading.RLock()


class Draws:
    def __init__(self, source: Iterable[Any]) -> None:
        batch_sampler = getattr(source, "batch_sampler", None)
        owners = source, getattr(source, "sampler", None), getattr(batch_sampler, "sampler", None)
        generators = (getattr(owner, "generator", None) for owner in (*owners, batch_sampler))
        self.generators = [each for each in generators if isinstance(each, torch.Generator)]
        # Checkpoints of format 1 have only those, so a sampler's others come after them.
        self.named_generators = len(self.generators)
        for owner in (*owners[1:], batch_sampler):
            for each in getattr(owner, "__dict__", {}).values():
                if isinstance(each, torch.Generator) and each not in self.generators:
                    self.generators.append(each)

    def states(self) -> States:
        with _lock:
            return {**host_random.get_state(), **dict(enumerate(self.own_states()))}

    def own_states(self) -> list[bytes]:
        return [host_random.to_bytes(each.get_state()) for each in self.generators]

    def set_own(self, states: States) -> None:
        for place, generator in enumerate(self.generators):
            if place in states:
                generator.set_state(host_random.from_bytes(states[place]))

    @contextlib.contextmanager
    def lent(self, states: States) -> Iterator[None]:
        """Draws go on from `states`, and update them. Generators that they lack are not lent."""
        with _lock:
            present = self.states()
            self._set(states)
            try:
                yield
            finally:
                states.update({key: x for key, x in self.states().items() if key in states})
                self._set({key: present[key] for key in states})

    def together(self, work: Callable[[], T], from_first: bool) -> tuple[T, States]:
        """Does work that draws, from the first replica's states or from this one's.

        Also returns the states that it left in the generators that had to be lent for it.
        """
        if job.world_size() == 1:
            return work(), {}
        own = self.states()
        before = gather_objects(own)
        states = dict(before[0] if from_first else own)
        real = [key for key in own if states.get(key) == own[key]]
        with self.lent(states):
            result = work()
        after = gather_objects(states)
        adopted = {key: after[[x.get(key) for x in before].index(own[key])][key] for key in real}
        with _lock:
            is_speaker = not job.is_thread_replica() or job.ordinal() == 0
            self._set(adopted) if is_speaker else self.set_own(adopted)
        return result, {key: x for key, x in states.items() if key not in real}

    def _set(self, states: States) -> None:
        host_random.put_state(states)
        self.set_own(states)


def seed_from(*facts: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest()) >> 1


def seed_host(seed: int) -> None:
    """Unlike torch.manual_seed, it leaves the device alone. Two of the three are one algorithm."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed + 1)
    np.random.seed((seed >> 31) % 2**32)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A private stream for the host's generators. It is quick enough for each batch."""
    with _lock:
        present = torch.get_rng_state(), random.getstate(), np.random.get_state(legacy=False)
        seed_host(seed)
        try:
            yield
        finally:
            torch.set_rng_state(present[0])
            random.setstate(present[1])
            np.random.set_state(present[2])


def private_states(seed: int) -> States:
    with seeded(seed):
        return {**host_random.get_state()}

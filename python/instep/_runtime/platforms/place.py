"""What a plugin needs to know of a job whose replicas are processes."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist

from instep._base.native import core

# Those of a PJRT client.
Options = dict[str, bool | int | float | str | list[int]]

_FAILURE = "failure"
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Place:
    ordinal: int
    size: int
    local_ordinal: int
    local_size: int
    store: dist.Store
    # Returns the address by which other hosts reach this one.
    address: Callable[[], str]

    def gather(self, topic: str, words: str = "") -> list[str]:
        """Each replica's words. It polls, since Ctrl-C cannot end a wait inside the store."""
        keys = [f"{topic}/{peer}" for peer in range(self.size)]
        self.store.set(keys[self.ordinal], words)
        start = time.monotonic()
        while not self.store.check(keys):
            if self.store.check([_FAILURE]):
                raise dist.DistBackendError(self.store.get(_FAILURE).decode())
            if time.monotonic() - start > core.timeout():
                late = [peer for peer, key in enumerate(keys) if not self.store.check([key])]
                raise dist.DistBackendError(
                    f"Replica {self.ordinal} waited {core.timeout():g} s for the replicas {late}. "
                    "A device starts only once every replica has used its own. Use it sooner on "
                    "those, or raise INSTEP_TIMEOUT."
                )
            time.sleep(_POLL_SECONDS)
        return [self.store.get(key).decode() for key in keys]

    def withdraw(self, reason: str) -> None:
        """Makes the peers that wait in `gather` raise."""
        with contextlib.suppress(dist.DistError):  # The store's host may have ended.
            self.store.compare_set(_FAILURE, "", reason)

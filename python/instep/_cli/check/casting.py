"""Starts the replicas that play a slice, and collects what they record."""

import argparse
import contextlib
import functools
import os
import pickle
import signal
import sys
import tempfile
from pathlib import Path
from typing import IO

from instep._cli.check.findings import Record
from instep._cli.check.machines import Slice
from instep._cli.check.replica import Player
from instep._launch import forks, processes
from instep._launch.function import MOST_REPLICAS
from instep._launch.outcome import ReplicaError, raise_first_cause

_MOST_PLAYED_IN_FULL = 4


def choose_cast(devices: int, everyone: bool) -> list[int]:
    """Scripts single out the first replica, and uneven shares the last. On a mesh of two axes, the
    second differs from the first along one, and from the last along the other."""
    if everyone and devices > MOST_REPLICAS:
        raise ValueError(f"--all-replicas would start {devices} processes. Leave it out.")
    if everyone or devices <= _MOST_PLAYED_IN_FULL:
        return list(range(devices))
    return [0, 1, devices - 1]


def rehearse(
    options: argparse.Namespace,
    target: Slice,
    shard: str | None = None,
    cast: list[int] | None = None,
) -> tuple[dict[int, Record], str | None]:
    """Returns the records by ordinal, and how the script failed, if it did.

    With `shard`, the script runs in silence, and that replaces what it gives `parallelize`.
    """
    devices = target.devices
    cast = cast or choose_cast(devices, options.all_replicas)
    started: list[processes.Process] = []
    with tempfile.TemporaryDirectory(prefix="instep-") as scratch:
        player = Player(options, target, Path(scratch), shard)
        prepare = functools.partial(player.prepare, cast)

        def start(mailbox: IO[bytes], environment: dict[str, str]) -> processes.Process:
            ordinal, size = str(cast[len(started)]), str(devices)
            place = {"RANK": ordinal, "LOCAL_RANK": ordinal}
            place |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
            started.append(forks.Fork(player.play, mailbox, environment | place, prepare))
            return started[-1]

        try:
            outcomes = processes.supervise(
                start, len(cast), "script", target.platform, has_store=False
            )
        finally:
            for process in started:  # A script that is cut short leaves its data loaders running.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            player.files.clean_up()
        if player.wider_cast_path.exists():
            wider = pickle.loads(player.wider_cast_path.read_bytes())
            print(
                f"instep: starting again with replicas {wider}, for the pipeline", file=sys.stderr
            )
            return rehearse(options, target, shard, wider)
        paths = {ordinal: player.record_path(ordinal) for ordinal in cast}
        records = {i: pickle.loads(path.read_bytes()) for i, path in paths.items() if path.exists()}
    try:
        by_ordinal = dict(zip(cast, outcomes, strict=True))
        raise_first_cause([by_ordinal.get(ordinal) for ordinal in range(devices)])
    except ReplicaError as error:
        return records, str(error)
    return records, None

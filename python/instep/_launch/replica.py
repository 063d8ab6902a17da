"""What a replica's process runs."""

import os
import pickle
import runpy
import sys
from collections.abc import Callable
from typing import Any

from instep._base.pickling import unpack
from instep._launch import report
from instep._launch.outcome import Outcome, run_to_outcome
from instep._runtime import job


def main(orders: int, mailbox: int) -> None:
    # By path, for a position of its own in a file that all replicas share.
    with open(f"/proc/self/fd/{orders}", "rb") as file:
        sys.path[:], sys.argv[:], work = pickle.load(file)
    os.close(orders)
    serve(lambda: unpack(work)(), mailbox)


def serve(work: Callable[[], Any], mailbox: int) -> None:
    """Joins the job, works, reports to the launcher and exits."""
    status = 0

    def join_and_work() -> Any:
        job.is_launched = True
        job.join_by_environment()
        with report.of_spawned_replica():
            return work()

    def deliver(outcome: Outcome) -> None:
        nonlocal status
        status = outcome.status
        # The launcher may stop this process as soon as a peer has failed too.
        flush_output()
        with open(mailbox, "wb", closefd=False) as file:
            pickle.dump(outcome, file)

    run_to_outcome(join_and_work, deliver)
    sys.exit(status)


def run_script(path: str, args: list[str]) -> None:
    """As `python path *args` would, but that a successful `sys.exit` returns."""
    sys.argv = [path, *args]
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as request:
        if request.code not in (None, 0):
            raise


def flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        if stream and not stream.closed:
            stream.flush()

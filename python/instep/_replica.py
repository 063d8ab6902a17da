"""What a replica's process runs."""

import os
import pickle
import sys
from typing import Any

from instep import _job
from instep._report import Report, run_and_report, unpack


def main(orders: int, mailbox: int) -> None:
    # By path, for a position of its own in a file that all replicas share.
    with open(f"/proc/self/fd/{orders}", "rb") as file:
        sys.path[:], sys.argv[:], work = pickle.load(file)
    os.close(orders)
    status = 0

    def join_and_work() -> Any:
        _job.ensure_joined()
        return unpack(work)()

    def deliver(report: Report) -> None:
        nonlocal status
        status = report.status
        # The launcher may stop this process as soon as a peer has failed too.
        for stream in sys.stdout, sys.stderr:
            if stream and not stream.closed:
                stream.flush()
        with open(mailbox, "wb") as file:
            pickle.dump(report, file)

    run_and_report(join_and_work, deliver)
    sys.exit(status)

"""Keeps a DataLoader's workers alive through a SIGTERM that is sent to the whole job.

PyTorch would raise for their death before the script could save. They still end with their parent.
"""

import multiprocessing

from torch.utils.data._utils import signal_handling

from instep._native import core


def install() -> None:
    set_handlers = signal_handling._set_worker_signal_handlers

    def set_handlers_and_outlast_sigterm() -> None:
        set_handlers()
        if (parent := multiprocessing.parent_process()) and parent.pid:
            core.heed_sigterm_only_from(parent.pid)

    signal_handling._set_worker_signal_handlers = set_handlers_and_outlast_sigterm

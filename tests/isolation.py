"""Runs checks in a child process, so that a crash or a hang is one more result."""

import collections
import multiprocessing
import os

# For one check.
DEADLINE_SECONDS = 900


def _work(check, names, prepare, pipe):
    prepare()
    for name in names:
        pipe.send(check(name))
    os._exit(0)


def results_of(check, names, prepare):
    """Yields each name and what `check` returns for it, or None if that crashed or hung."""
    fork = multiprocessing.get_context("fork")
    waiting = collections.deque(names)
    while waiting:
        ours, theirs = fork.Pipe(duplex=False)
        child = fork.Process(target=_work, args=(check, list(waiting), prepare, theirs))
        child.start()
        theirs.close()
        try:
            while waiting:
                if not ours.poll(DEADLINE_SECONDS):
                    child.kill()
                found = ours.recv()
                yield waiting.popleft(), found
        except EOFError:
            yield waiting.popleft(), None
        child.join()

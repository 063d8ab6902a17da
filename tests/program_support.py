"""Runs the scripts of tests/programs, each of which serves many tests with one launch."""

import sys

import torch
from common import Failure

from support import INSTEP, ROOT, Job


class Results:
    """`results["case"]` lists what each of the program's recorders got from that case."""

    def __init__(self, folder):
        self.folder = folder
        files = sorted(folder.glob("results-*.pt"))
        self._saved = [torch.load(file, weights_only=False) for file in files]

    def __getitem__(self, case):
        found = [saved[case] for saved in self._saved if case in saved]
        assert found, f"{case} was not run"
        for each in found:
            assert not isinstance(each, Failure), each
        return found


def run_program(name, folder, replicas=None):
    """Runs one of tests/programs, under `instep run` or else plain python, for its results."""
    launcher = [*INSTEP, "run", "--replicas", replicas] if replicas else [sys.executable]
    Job(*launcher, ROOT / "tests" / "programs" / name, folder).succeed(deadline=420)
    return Results(folder)

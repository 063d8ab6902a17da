"""The torch.distributed backend, under each launcher."""

import sys

import distributed_checks
import pytest
import torch.distributed as dist

import instep
from support import INSTEP, Job, launch_by

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


@pytest.mark.parametrize(
    "launcher",
    [
        [*INSTEP, "run", "--replicas", 2],
        [*TORCHRUN, "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2],
    ],
    ids=["instep run", "torchrun"],
)
def test_from_the_command_line(launcher):
    assert Job(*launcher, distributed_checks.__file__).succeed().stdout.count("passed") == 2


def test_under_launch_across_hosts():
    assert launch_by("gloo", distributed_checks.main, replicas=3) == ["passed"] * 3


def test_threads_are_told_why_they_cannot_use_it():
    def work():
        dist.init_process_group("xla", store=dist.HashStore(), rank=0, world_size=1)

    with pytest.raises(instep.ReplicaError, match="one rank for a whole process"):
        launch_by("threads", work, replicas=1)

"""Runs `instep check`. The TPU compiler gets no network, which it would otherwise ask."""

import importlib.util
import json
import os
import shutil
import subprocess

import pytest

from support import INSTEP, Job

# Even the loopback interface is down.
OFFLINE = ["unshare", "--net"]
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
}
ONE_CHIP = [("--gpu", "h100:1"), ("--tpu", "v5e:1x1")]
EIGHT_CHIPS = [("--gpu", "h100:8"), ("--tpu", "v5e:2x4")]


def on_each(targets):
    return pytest.mark.parametrize("target", targets, ids=lambda target: target[1])


def offline(*command, env=None, **options):
    if not importlib.util.find_spec("libtpu"):
        pytest.skip('It needs libtpu: pip install ".[tpu]".')
    if not os.environ.get("CI") and (
        not shutil.which("unshare")
        or subprocess.run([*OFFLINE, "true"], capture_output=True).returncode
    ):
        pytest.skip("Making a network namespace needs root and unshare.")
    return Job(*OFFLINE, *command, env=VARIABLES | (env or {}), **options)


def check(*arguments, **options):
    return (offline if "--tpu" in arguments else Job)(*INSTEP, "check", *arguments, **options)


def passing_facts(*arguments, **options):
    facts = json.loads(check("--json", *arguments, **options).succeed(deadline=400).stdout)
    assert (facts["passed"], facts["errors"]) == (True, [])
    return facts

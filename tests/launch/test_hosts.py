"""Two hosts, as network namespaces that are joined by a virtual cable."""

import os
import shutil
import subprocess
import sys
import uuid

import pytest

from support import INSTEP, Job, write_script

pytestmark = pytest.mark.cpu_only("it chooses its own devices")

TRAINING = """
    import sys, torch, instep
    torch.manual_seed(instep.ordinal())
    model = torch.nn.Sequential(torch.nn.Linear(300, 400), torch.nn.Tanh())
    instep.parallelize(model, instep.Mesh(data=instep.world_size()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(int(sys.argv[1])):
        loss = model(torch.randn(8, 300).to("xla")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        mean = instep.all_reduce(loss.detach(), "mean").item()
        if instep.ordinal() == 0 and step < 5:
            print(mean.hex(), flush=True)
    instep.assert_replicas_equal(model)
"""


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@pytest.fixture
def hosts():
    if not os.environ.get("CI") and (os.geteuid() != 0 or not shutil.which("ip")):
        pytest.skip("Making network namespaces needs root and iproute2.")
    names = [f"instep-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    try:
        for name in names:
            ip("netns", "add", name)
        ip(
            "-n",
            names[0],
            "link",
            "add",
            "cable",
            "type",
            "veth",
            "peer",
            "cable",
            "netns",
            names[1],
        )
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "cable")
            for link in "cable", "lo":
                ip("-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def torchrun(hosts, per_host, *command, timeout=120):
    return [
        Job(
            *("ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run"),
            *("--nnodes", 2, "--node-rank", node, "--nproc-per-node", per_host),
            *("--master-addr", "10.77.0.1", "--master-port", 29500, *command),
            # The namespaces have no name server to wait for.
            env={"INSTEP_TIMEOUT": str(timeout), "RES_OPTIONS": "timeout:1 attempts:1"},
        )
        for node, name in enumerate(hosts)
    ]


def test_two_hosts_train_as_one_does(hosts, tmp_path):
    script = write_script(tmp_path, TRAINING)
    first, _ = (job.succeed() for job in torchrun(hosts, 2, script, 5))
    assert len(first.stdout.split()) == 5
    assert first.stdout == Job(*INSTEP, "run", "--replicas", 4, script, 5).succeed().stdout


def test_cutting_the_link_is_an_error(hosts, tmp_path):
    jobs = torchrun(hosts, 1, write_script(tmp_path, TRAINING), 100_000, timeout=15)
    assert jobs[0].process.stdout.readline()
    ip("-n", hosts[1], "link", "set", "cable", "down")
    for node, job in enumerate(jobs):
        assert job.finish(deadline=90).status != 0
        assert f"Replica {1 - node} stopped answering while replica {node} waited" in job.stderr

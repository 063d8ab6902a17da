"""The stage of `instep check` that needs no compiler: a script is recorded, and saves nothing."""

import json
import sys

import pytest

from support import Job, write_script

pytestmark = pytest.mark.cpu_only("it chooses its own devices")

REHEARSE = """
    import argparse, json
    from instep._cli.check.casting import rehearse
    from instep._cli.check.machines import Slice

    options = argparse.Namespace(script="train.py", args=[], steps=3, all_replicas=False, json=True)
    chips = Slice("v5e:2x4", "tpu", 8, "v5e", 16 << 30, 15 << 30, None)
    records, failure = rehearse(options, chips)
    assert failure is None, failure
    print(json.dumps({i: [each.steps, each.withheld] for i, each in records.items()}))
"""
TRAIN = """
    import itertools, torch, safetensors.torch, instep

    torch.distributed.init_process_group("gloo")
    model = instep.parallelize(torch.nn.Linear(8, 8), instep.Mesh(data=8), shard={shard})
    update = {update}
    for _ in itertools.count():
        model(torch.ones(2, 8).to("xla")).sum().backward()
        update()
        weights = instep.full_state_dict(model)
        torch.save(weights, f"{{instep.ordinal()}}.pt")
        safetensors.torch.save_file(weights, "model.safetensors")
        assert torch.load(f"{{instep.ordinal()}}.pt")["weight"].shape == (8, 8)
        instep.save("run", model=model)
"""


@pytest.mark.parametrize(
    ("shard", "update"),
    [("'parameters'", "torch.optim.SGD(model.parameters(), 0.1).step"), (None, "instep.sync")],
)
def test_a_script_stops_after_its_steps_and_leaves_no_file(tmp_path, shard, update):
    write_script(tmp_path, TRAIN.format(shard=shard, update=update), "train.py")
    job = Job(sys.executable, write_script(tmp_path, REHEARSE), cwd=tmp_path).succeed()
    expected = {i: [3, [f"{i}.pt", "model.safetensors", "run"]] for i in "017"}
    assert json.loads(job.stdout) == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ["script.py", "train.py"]

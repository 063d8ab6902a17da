"""Jobs under the variables that `srun` gives its tasks."""

import os
import sys

import pytest

from instep._runtime import slurm
from support import INSTEP, Job, write_script


def variables_of(task, hosts="node7", tasks="2", node=0, local=None):
    words = {
        "JOB_ID": os.getpid(), "STEP_ID": 0, "STEP_NUM_TASKS": 2, "NTASKS": 2, "PROCID": task,
        "LOCALID": task if local is None else local, "NODEID": node, "STEP_NODELIST": hosts,
        "STEP_TASKS_PER_NODE": tasks, "JOB_NAME": "train", "NTASKS_PER_NODE": tasks[0],
    }  # fmt: skip
    return {f"SLURM_{name}": str(value) for name, value in words.items()}


def run_tasks(script, variables):
    jobs = [Job(sys.executable, script, env=each) for each in variables]
    return [job.succeed().stdout for job in jobs]


def test_the_tasks_are_the_replicas_of_one_job(tmp_path):
    source = """
        import torch, instep
        torch.distributed.init_process_group("xla")
        print(instep.all_gather(torch.tensor([instep.ordinal()]).to("xla")).tolist())
    """
    assert run_tasks(write_script(tmp_path, source), map(variables_of, (0, 1))) == ["[0, 1]\n"] * 2


def test_lightning_trains_one_model_on_two_nodes(tmp_path):
    source = """
        import lightning, torch, instep.lightning

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(()))

            def training_step(self, x, index):
                return (self.weight * x).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 1)

        def trainer(nodes):
            return lightning.Trainer(
                strategy=instep.lightning.InstepStrategy(), num_nodes=nodes,
                max_epochs=1, barebones=True
            )

        try:
            trainer(3)
        except ValueError as error:
            print(str(error).partition(".")[0])
        trainer(2).fit(model := Module(), torch.utils.data.DataLoader(torch.tensor([1.0, 5.0])))
        print(model.weight.item())
    """
    tasks = [variables_of(i, "127.0.0.[1-2]", "1(x2)", node=i, local=0) for i in (0, 1)]
    expected = "num_nodes is 3, and this job is on 2\n-3.0\n"
    assert run_tasks(write_script(tmp_path, source), tasks) == [expected] * 2


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("gpu[08-11,14],big3", "gpu08"), ("a,b[1-2]", "a"), ("rack[2-3]-n[01,04]", "rack2-n01")],
)
def test_slurms_short_forms(hosts, first):
    found = slurm._variables_from(variables_of(9, hosts, "4(x2),3", node=2, local=1))
    assert [found[name] for name in ("MASTER_ADDR", "LOCAL_WORLD_SIZE", "GROUP_RANK")] == [
        first,
        "3",
        "2",
    ]


def test_a_batch_script_is_one_process():
    variables = {name: x for name, x in variables_of(0).items() if "STEP" not in name}
    job = Job(sys.executable, "-c", "import instep; print(instep.world_size())", env=variables)
    assert job.succeed().stdout == "1\n"


def test_instep_run_does_not_start_a_job_in_each_task():
    job = Job(*INSTEP, "run", __file__, env=variables_of(0)).finish()
    assert (job.status, "run `srun python" in job.stderr) == (2, True)

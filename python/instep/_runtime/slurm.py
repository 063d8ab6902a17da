"""The tasks of an `srun` are a job's replicas, as the workers of a `torchrun` are."""

import os
import re
from collections.abc import Mapping

# Only a step has it. A batch script has the job's count of tasks too, and is one process.
TASKS = "SLURM_STEP_NUM_TASKS"
# Below the ports that Linux hands out by itself.
_PORTS = range(10_000, 30_000)


def has_peers() -> bool:
    return int(os.environ.get(TASKS) or 1) > 1


def adopt_job() -> None:
    """Sets torchrun's variables, unless a launcher inside the task has."""
    if has_peers() and "RANK" not in os.environ:
        for name, value in _variables_from(os.environ).items():
            os.environ.setdefault(name, value)


def _variables_from(slurms: Mapping[str, str]) -> dict[str, str]:
    # Such as "4(x2),3".
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", slurms["SLURM_STEP_TASKS_PER_NODE"])
    tasks = [count for count, hosts in runs for _ in range(int(hosts or 1))]
    # Such as "gpu[08-11,14],big3".
    first_host = re.sub(r"\[(\d+)[^]]*]", r"\1", slurms["SLURM_STEP_NODELIST"]).partition(",")[0]
    # Jobs that share a host have near numbers, as the steps of one job do.
    number = 97 * int(slurms["SLURM_JOB_ID"]) + int(slurms["SLURM_STEP_ID"])
    return {
        "RANK": slurms["SLURM_PROCID"],
        "WORLD_SIZE": slurms[TASKS],
        "LOCAL_RANK": slurms["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": tasks[int(slurms["SLURM_NODEID"])],
        "GROUP_RANK": slurms["SLURM_NODEID"],
        "MASTER_ADDR": first_host if len(tasks) > 1 else "127.0.0.1",
        "MASTER_PORT": str(_PORTS[number % len(_PORTS)]),
    }

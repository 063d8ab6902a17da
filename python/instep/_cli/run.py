"""`instep run`."""

import argparse
import functools
import os
import sys

from instep._base.native import core
from instep._base.pickling import pack, unpack
from instep._launch import processes, report
from instep._launch.function import check_job
from instep._launch.outcome import raise_first_cause
from instep._launch.replica import run_script
from instep._patches.torch_xla_path import offer_torch_xla
from instep._runtime import slurm


def run(options: argparse.Namespace) -> int:
    if slurm.has_peers():
        raise ValueError(
            "Each of srun's tasks would start a job of its own. For one job, run `srun python "
            f"{options.script}` with a task for each replica. For separate jobs, unset "
            f"{slurm.TASKS}."
        )
    count, platform = check_job(options.replicas, options.platform)
    if not os.path.isfile(options.script):
        raise ValueError(f"There is no file {options.script}.")
    is_misplaced = any(word.startswith("--replicas") for word in options.args)
    if options.replicas is None and count == 1 and is_misplaced:
        print(
            "instep: running 1 replica. For more, put --replicas before the script.",
            file=sys.stderr,
        )
    if options.strict:
        os.environ["INSTEP_STRICT"] = "1"
    work = pack(
        functools.partial(_replica, options.script, options.args, options.report, options.strict),
        "xla",
    )
    outcomes = processes.run(work, count, platform, role="script")
    raise_first_cause(outcomes)
    summaries = [unpack(each.result) for each in outcomes if each and each.result]
    if summaries := [summary for summary in summaries if summary]:
        describe = report.describe if options.report else report.describe_programs
        print(describe(summaries), file=sys.stderr)
    return 0


def _replica(path: str, args: list[str], reports: bool, is_strict: bool) -> report.Summary | None:
    offer_torch_xla()
    if not reports:
        run_script(path, args)
        return report.Summary.take() if is_strict and core.is_started() else None
    with report.of_script():
        run_script(path, args)
    return report.Summary.take()

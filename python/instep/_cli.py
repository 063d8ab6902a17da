"""The `instep` command."""

import argparse
import functools
import os
import runpy
import sys
from collections.abc import Sequence

from instep import _processes, _summary
from instep._launch import check_job
from instep._native import VERSION
from instep._report import ReplicaError, pack, raise_first_cause, unpack
from instep._summary import Summary, describe


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="instep", description="Train PyTorch models on many XLA devices."
    )
    parser.add_argument("--version", action="version", version=f"instep {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "Run a script on several replicas, one process each."
    run = commands.add_parser("run", help=summary, description=summary)
    run.add_argument("--replicas", type=int, metavar="N", help="how many (default: 1)")
    run.add_argument("--platform", help="where they run (default: cpu)")
    run.add_argument("--report", action="store_true", help="end with where the time went, and why")
    run.add_argument("script", help="the Python file that each replica runs")
    run.add_argument(
        "args", nargs=argparse.REMAINDER, help="the script's own arguments"
    ).required = False
    options = parser.parse_args(arguments)

    try:
        count = check_job(options.replicas, options.platform)
        if not os.path.isfile(options.script):
            raise ValueError(f"There is no file {options.script}.")
    except (ValueError, RuntimeError) as error:
        run.exit(2, f"instep: {error}\n")
    if options.replicas is None and any(word.startswith("--replicas") for word in options.args):
        print(
            "instep: running 1 replica. For more, put --replicas before the script.",
            file=sys.stderr,
        )
    task = _run_and_summarize if options.report else _run_script
    work = pack(functools.partial(task, options.script, options.args), "xla")
    try:
        reports = _processes.run(work, count, role="script")
        raise_first_cause(reports)
    except ReplicaError as error:
        print(f"instep: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return 130
    if options.report:
        summaries = [unpack(report.result) for report in reports if report and report.result]
        print(describe(summaries), file=sys.stderr)
    return 0


def _run_script(path: str, args: list[str]) -> None:
    sys.argv = [path, *args]
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    runpy.run_path(path, run_name="__main__")


def _run_and_summarize(path: str, args: list[str]) -> Summary:
    with _summary.of_script():
        try:
            _run_script(path, args)
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
    return Summary.take()

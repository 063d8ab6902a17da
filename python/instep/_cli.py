"""The `instep` command."""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Sequence

from instep import _check, _doctor, _processes, _summary
from instep._launch import check_job
from instep._native import VERSION
from instep._pickling import pack, unpack
from instep._replica import run_script
from instep._report import ReplicaError, raise_first_cause
from instep._summary import Summary, describe


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _make_parser()
    options = parser.parse_args(arguments)
    try:
        return int(options.command(options))
    except ReplicaError as error:
        print(f"instep: {error}", file=sys.stderr)
        return error.status
    except (ValueError, RuntimeError) as error:
        parser.exit(2, f"instep: {error}\n")
    except KeyboardInterrupt:
        return 130


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="instep", description="Train PyTorch models on many XLA devices."
    )
    parser.add_argument("--version", action="version", version=f"instep {VERSION}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def add_command(
        name: str, command: Callable[[argparse.Namespace], int], summary: str
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(command=command)
        return added

    run = add_command("run", _run, "Run a script on several replicas, one process each.")
    run.add_argument(
        "--replicas",
        type=int,
        metavar="N",
        help="how many (default: one for each GPU or TPU chip, and otherwise 1)",
    )
    _add_platform(run)
    run.add_argument(
        "--strict",
        action="store_true",
        help="raise if replicas differ in a way that could hang a TPU (always so off the CPU)",
    )
    run.add_argument("--report", action="store_true", help="end with where the time went, and why")
    _add_script(run)

    check = add_command("check", _check.check, "Compile a script for a TPU slice, without one.")
    _check.add_options(check)
    _add_script(check)

    summary = "List versions, plugins and devices, and try an all-reduce."
    _add_platform(add_command("doctor", lambda options: _doctor.run(options.platform), summary))
    return parser


def _add_platform(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--platform", help="cpu, cuda, tpu or a PJRT plugin's file (default: PJRT_DEVICE, or cpu)"
    )


def _add_script(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", help="the Python file that each replica runs")
    parser.add_argument(
        "args", nargs=argparse.REMAINDER, help="the script's own arguments"
    ).required = False


def _run(options: argparse.Namespace) -> int:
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
    task = _run_and_summarize if options.report else run_script
    work = pack(functools.partial(task, options.script, options.args), "xla")
    reports = _processes.run(work, count, platform, role="script")
    raise_first_cause(reports)
    if options.report:
        summaries = [unpack(report.result) for report in reports if report and report.result]
        print(describe(summaries), file=sys.stderr)
    return 0


def _run_and_summarize(path: str, args: list[str]) -> Summary:
    with _summary.of_script():
        run_script(path, args)
    return Summary.take()

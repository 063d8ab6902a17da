"""The `instep` command."""

import argparse
import sys
from collections.abc import Callable, Sequence

from instep._base.native import VERSION
from instep._cli import check, doctor, run
from instep._launch.outcome import ReplicaError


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

    running = add_command("run", run.run, "Run a script on several replicas, one process each.")
    running.add_argument(
        "--replicas",
        type=int,
        metavar="N",
        help="how many (default: one for each GPU or TPU chip, and otherwise 1)",
    )
    _add_platform(running)
    running.add_argument(
        "--strict",
        action="store_true",
        help="raise where replicas could hang a TPU, and say what it would compile",
    )
    running.add_argument(
        "--report", action="store_true", help="end with where the time went, and why"
    )
    _add_script(running)

    checking = add_command("check", check.check, "Compile a script for GPUs or TPUs, without any.")
    check.add_options(checking)
    _add_script(checking)

    summary = "List versions, plugins and devices, and try an all-reduce."
    _add_platform(add_command("doctor", lambda options: doctor.run(options.platform), summary))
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

"""`instep check`: records a script's steps for GPUs or TPUs, and compiles them without any."""

from instep._cli.check.command import add_options, check

__all__ = ["add_options", "check"]

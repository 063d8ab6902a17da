"""`instep check`: records a script's steps for a TPU slice, and compiles them without one."""

from instep._cli.check.command import add_options, check

__all__ = ["add_options", "check"]

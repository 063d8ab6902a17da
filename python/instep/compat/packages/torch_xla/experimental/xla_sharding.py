"""The older name of `distributed.spmd`."""

from ..distributed.spmd import *  # noqa: F403

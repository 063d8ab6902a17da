"""The older way to have init_method="xla://"."""

from ..distributed import xla_backend  # noqa: F401

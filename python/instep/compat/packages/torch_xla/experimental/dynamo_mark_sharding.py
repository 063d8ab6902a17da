"""The older way to have `torch.ops.xla.dynamo_mark_sharding`."""

from ..distributed import spmd  # noqa: F401

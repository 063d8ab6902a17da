"""`xs`: marks that tell XLA how to divide tensors among the devices. See docs/spmd.md."""

from . import xla_sharding
from .api import auto_policy, xla_distribute_module, xla_distribute_tensor
from .xla_sharding import *  # noqa: F403

__all__ = ["auto_policy", "xla_distribute_module", "xla_distribute_tensor"]
__all__ += xla_sharding.__all__

"""The older place of these classes."""

from ..distributed.spmd import XLAShard, XLAShardedTensor

__all__ = ["XLAShard", "XLAShardedTensor"]

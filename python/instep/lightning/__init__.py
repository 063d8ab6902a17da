"""Instep as a strategy for Lightning's Trainer and Fabric. It needs the package `lightning`."""

from instep._patches import patch as _patch
from instep._patches import table as _table
from instep.lightning._strategy import InstepStrategy

__all__ = ["InstepStrategy"]

_patch.apply(_table.FOR_THE_STRATEGY)

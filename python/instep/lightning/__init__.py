"""Instep as a strategy for Lightning's Trainer and Fabric. It needs the package `lightning`."""

from instep.lightning._strategy import InstepStrategy

__all__ = ["InstepStrategy"]

"""Gives tensor peers one batch, and data replicas disjoint ones that cover the data."""

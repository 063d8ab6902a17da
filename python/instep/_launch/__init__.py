"""Starts replicas as processes, forks or threads, and tells how they ended."""

"""Rent GPUs, run a task on them, end the bill."""

__version__ = "0.1.0"

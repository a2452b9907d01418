"""Managed jobs, pipelines, sweeps and pools: what should be running, and the steps to that."""

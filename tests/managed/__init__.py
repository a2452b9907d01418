"""Managed jobs, pipelines, sweeps and pools."""

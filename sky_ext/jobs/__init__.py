"""Managed jobs, pipelines, sweeps and pools. docs/python.md describes this API.

A job is given by its id. A name stands for all jobs of the latest submission under it. A list
stands for the jobs in it, and an empty one for none.
"""

from sky_ext.jobs.access import StillRunning, download, logs, ssh_command, wait
from sky_ext.jobs.checkpoints import clean, with_checkpoints
from sky_ext.jobs.lifecycle import cancel, launch, plan, read_pipeline, rerun, rerun_plan, resume
from sky_ext.jobs.listing import latest, queue, reporting, sweeps
from sky_ext.jobs.pools import pool_apply, pool_down, pool_logs, pool_plan, pool_resize, pool_status
from sky_ext.jobs.ranking import best, is_higher_better, ranked
from sky_ext.managed.planning import JobsPlan
from sky_ext.managed.rerunning import RerunPlan
from sky_ext.managed.selecting import JobNotFound
from sky_ext.managed.visiting import NoMachine
from sky_ext.state.managed import JobStatus
from sky_ext.state.summaries import Checkpoint, JobAttempt, ManagedJob, PoolStatus, Sweep, Worker

__all__ = [
    "Checkpoint",
    "JobAttempt",
    "JobNotFound",
    "JobStatus",
    "JobsPlan",
    "ManagedJob",
    "NoMachine",
    "PoolStatus",
    "RerunPlan",
    "StillRunning",
    "Sweep",
    "Worker",
    "best",
    "cancel",
    "clean",
    "download",
    "is_higher_better",
    "latest",
    "launch",
    "logs",
    "plan",
    "pool_apply",
    "pool_down",
    "pool_logs",
    "pool_plan",
    "pool_resize",
    "pool_status",
    "queue",
    "ranked",
    "read_pipeline",
    "reporting",
    "rerun",
    "rerun_plan",
    "resume",
    "ssh_command",
    "sweeps",
    "wait",
    "with_checkpoints",
]

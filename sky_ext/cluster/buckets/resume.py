"""Resumes write-back on nodes that restarted unasked, and so lost their credentials."""

from __future__ import annotations

from dataclasses import replace

from sky_ext import errors
from sky_ext.cluster.buckets import attach, stores
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.config import Config
from sky_ext.events import Notice, Report
from sky_ext.task.task import Task


def resume(nodes: Fleet, job: Task, config: Config, report: Report) -> None:
    """Attach again those buckets of the latest launch whose secrets this job brings."""
    if not (kept := nodes.rental.preparation):
        return
    nodes.connect()  # the job may need only the head
    waiting = {
        mount.path for agent in nodes.agents for mount in agent.unsaving if not mount.problem
    }
    task = kept.restored({**job.envs, **job.secrets})
    lacking = [name for name in kept.secret_names if name not in task.secrets]
    for bucket in task.buckets:
        if bucket.path in waiting and not any(stores.reads(bucket, name) for name in lacking):
            try:
                attach.attach(nodes, replace(task, buckets=(bucket,)), config, report)
            except errors.NodeUnreachable:
                raise
            except (errors.NodeError, errors.TaskError) as error:  # the job may be the remedy
                report(Notice(error.message, warning=True))

"""`exec`: a job on a cluster that is up. Kept apart from `launch`, whose imports are slow."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from sky_ext import errors
from sky_ext.cluster import lookup
from sky_ext.cluster.jobs.follow import follow
from sky_ext.cluster.jobs.model import Result
from sky_ext.cluster.jobs.submit import fitting_gpus, submit
from sky_ext.cluster.nodes import files
from sky_ext.cluster.reach import reach
from sky_ext.config import reader
from sky_ext.events import Notice, Report, ignore
from sky_ext.task.model import Task


def exec(name: str, task: Task, *, detach: bool = False, report: Report = ignore) -> Result:
    """Sync the workdir and queue `run`. Setup, mounts and limits are left as they are."""
    config = reader.load(report)
    for notice in task.notices:
        report(Notice(notice))
    if not task.run:
        raise errors.TaskError("The task has nothing to run.", "Give it `run`, or a command.")
    with ExitStack() as stack:
        with lookup.locked(name, config, report):
            rental = lookup.find(name)
            size = (task.num_nodes or 1, fitting_gpus(task, rental, for_exec=True))
            ranks = None if task.workdir or size[0] > 1 else [0]
            nodes = stack.enter_context(reach(rental, ranks, report))
            files.send(nodes, replace(task, file_mounts={}), config, report)
            job = submit(nodes, task, size, "never", report)
        return follow(nodes, job, task, detach, report)

"""`exec`: a job on a cluster that is up. Kept apart from `launch`, whose imports are slow."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from sky_ext import errors
from sky_ext.cluster import lookup, reused
from sky_ext.cluster.jobs import stale
from sky_ext.cluster.jobs.follow import follow
from sky_ext.cluster.jobs.model import Result
from sky_ext.cluster.jobs.submit import fitting_gpus, submit
from sky_ext.cluster.nodes import files
from sky_ext.cluster.reach import reach
from sky_ext.config import reader
from sky_ext.events import Notice, Report, ignore
from sky_ext.task import variables
from sky_ext.task.task import Task


def exec(
    name: str,
    task: Task,
    *,
    detach: bool = False,
    isolated: bool = False,
    gpus: float | None = None,
    report: Report = ignore,
) -> Result:
    """Sync the task's workdir, if any, and queue `run`. Setup, mounts and limits stay as they are.

    `isolated` gives the job its own copy of the workdir. `gpus` is a count per node, of whichever
    model the cluster has. The job has the envs of the last launch, unless it gives its own.
    """
    config = reader.load(report)
    for notice in task.cluster_notices:
        report(Notice(notice))
    if not task.run:
        raise errors.TaskError("The task has nothing to run.", "Give it `run`, or a command.")
    with ExitStack() as stack:
        with lookup.locked(name, config, report):
            rental = lookup.find(name)
            if isolated:
                from sky_ext.cluster.jobs import conflicts

                conflicts.check_own_copy(task, Task(workdir=task.workdir or rental.workdir))
            reused.mention_keys(task, "exec", rental, report)
            fitting, has = fitting_gpus(task, rental, for_exec=True), rental.gpus_per_node
            if gpus is not None and not (0 <= gpus <= has and gpus // 1 in (0, gpus)):
                raise errors.ClusterError(
                    f"The job asks for {gpus:g} GPUs, and a node of {name} has {has}.",
                    "Ask for a whole number up to that, or for a share of one, such as 0.5.",
                )
            size = (task.num_nodes or 1, fitting if gpus is None else gpus)
            if 0 < size[1] < has and variables.GPU_LIST in (*task.envs, *task.secrets):
                raise errors.TaskError(
                    f"The job takes some of a node's GPUs, so the queue sets {variables.GPU_LIST}.",
                    "Leave out that variable, or leave out --gpus to choose the GPUs yourself.",
                )
            ranks = None if task.workdir or isolated or size[0] > 1 else [0]
            nodes = stack.enter_context(reach(rental, ranks, report))
            code = replace(task, file_mounts={}, setup=None)
            fill = files.apart(nodes, code, report)
            if not task.workdir:
                stale.mention_unsent(nodes, report)
            elif not fill and files.send(nodes, code, config, report).changed_workdir:
                stale.mention_affected(nodes, report)
            job = submit(nodes, task, size, "never", config, report, isolated, fill)
            if job and job.workdir:
                report(Notice(f"Job {job.id} works in {job.workdir}."))
        return follow(nodes, job, task, detach, report)

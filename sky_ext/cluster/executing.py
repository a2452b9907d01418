"""`exec`: a job on a cluster that is up. Kept apart from `launch`, whose imports are slow."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace

from sky_ext import errors
from sky_ext.cluster import access, fleet, jobs, stored, submitting
from sky_ext.config import reader as config_file
from sky_ext.events import Notice, Report, ignore
from sky_ext.state import locks
from sky_ext.state.records import Record
from sky_ext.task.model import Resources, Task


@dataclass(frozen=True)
class Result:
    cluster: str
    job: jobs.Job | None  # as it ended or, if detached, as submitted; None with nothing to run


def exec(name: str, task: Task, *, detach: bool = False, report: Report = ignore) -> Result:
    """Sync the workdir and queue `run`. Setup, mounts and limits are left as they are."""
    config = config_file.load()
    for notice in task.notices:
        report(Notice(notice))
    if not task.run:
        raise errors.TaskError("The task has nothing to run.", "Give it `run`, or a command.")
    with ExitStack() as stack:
        with stored.locked(name, config, report), locks.yields_to_down(name):
            record = stored.find(name)
            size = (task.num_nodes or 1, fitting_gpus(task, record, for_exec=True))
            ranks = None if task.workdir or size[0] > 1 else [0]
            nodes = stack.enter_context(access.reach(record, ranks, report))
            submitting.send_files(nodes, task, config, report, mounts=False)
            job_id = submitting.submit(nodes, task, size, "never", report)
        return attach(nodes, job_id, task, detach, report)


def attach(
    nodes: fleet.Fleet, job_id: int | None, task: Task, detach: bool, report: Report
) -> Result:
    name = nodes.record.name
    if job_id is None:
        return Result(name, None)
    for rank in [rank for rank in nodes.by_rank if rank]:  # an open connection counts as busy
        nodes.by_rank.pop(rank).close()
    if detach:
        return Result(name, jobs.Job.from_json(nodes.head.call("job", job_id=job_id)))
    return Result(name, jobs.stream(nodes, job_id, task.secrets.values(), report))


def fitting_gpus(task: Task, record: Record, for_exec: bool = False) -> float:
    """The GPUs per node that the task's job gets. Raises if it does not fit the cluster."""
    if task.candidates == (Resources(),) and not task.volumes and not task.num_nodes:
        return 0
    from sky_ext.planner import existing

    offer, request = stored.offer_of(record), existing.request_from_json(record.request)
    for candidate in task.candidates:
        if not existing.differences(
            replace(task, candidates=(candidate,)), offer, request, for_exec
        ):
            whole = fleet.gpus_per_node(record)
            if candidate.accelerator:
                return min(candidate.accelerator.count, whole)
            return whole if candidate.instance_type else 0
    lines = "".join(f"\n  {each}" for each in existing.differences(task, offer, request, for_exec))
    raise errors.ClusterError(
        f"The task does not fit the cluster {record.name!r}:{lines}",
        f"Launch it under another name with -c, or run `sky-ext down {record.name}` first.",
    )

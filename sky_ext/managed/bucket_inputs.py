"""Tells which results a job counts on finding in the buckets that it mounts.

They are those of its pipeline's earlier tasks, and of the jobs that it depends on. Another job's
may take their place at any time, so agent/buckets/result_copies.py checks each node's copy.
"""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Iterator
from dataclasses import replace

from sky_ext.agent import filesystem
from sky_ext.cluster import buckets
from sky_ext.errors import UsageError
from sky_ext.managed import old_results, result_paths
from sky_ext.state import managed
from sky_ext.state.managed import JobRecord, Submission
from sky_ext.task import node_paths
from sky_ext.task.spec import Bucket, BucketInput
from sky_ext.task.task import Task


def attached(submission: Submission, stage: int, task: Task) -> Task:
    """Return this task of a submission with the `inputs` of its buckets."""
    if not (task.buckets and (stage or submission.depends_on)):
        return task
    makers = _makers(submission, stage)
    found = (
        replace(mount, inputs=tuple(each for maker in makers for each in _in(mount, task, *maker)))
        for mount in task.buckets
    )
    return replace(task, buckets=tuple(found))


def check(submission: Submission, stage: int) -> None:
    """Raise, before a machine is rented, for a mount that its node is known to refuse."""
    task = submission.stages[stage].held.task
    mounts = [each for each in task.buckets if each.mode != "COPY"]
    latest = {
        (buckets.location(to), node_paths.top_of_result(result)): (job, result, to)
        for job, _, maker in (_makers(submission, stage) if mounts else ())
        for result, to in maker.results.items()
        if isinstance(to, Bucket)
    }
    # For these, the job's record may tell of a task that is to run again.
    again = {result for each in submission.stages[stage:] for result in each.held.task.results}
    for mount, (job, result, to) in itertools.product(mounts, latest.values()):
        is_known = job.submission != submission.id or result not in again
        if (
            is_known
            and result_paths.has_moved(job, result, to)
            and is_read(mount, task, to, result)
        ):
            raise UsageError(
                f"{mount.path} would not have the result {result} of job {job.id}, which has moved "
                f"to {job.result_paths[result]}.",
                "Give that bucket `mode: COPY`, which finds it wherever it is.",
            )


def is_read(mount: Bucket, task: Task, to: Bucket, result: str) -> bool:
    """Tell whether a task may read this result through a mount.

    A mount that is written back has to become a copy for that. So one of a larger folder, which may
    be too large to copy, counts only if the task names a path that leads to the result.
    """
    if node_paths.shows_result(mount, to, result):
        return True
    ours, theirs = buckets.location(mount), buckets.location(to)
    if not (node_paths.is_same_bucket(mount, to) and filesystem.is_inside(theirs, ours)):
        return False
    there = posixpath.join(
        mount.path, posixpath.relpath(theirs, ours), node_paths.top_of_result(result)
    )
    return mount.mode == "COPY" or old_results.names(task, node_paths.full(there), mount.path)


def _makers(submission: Submission, stage: int) -> list[tuple[JobRecord, int, Task]]:
    """Return the tasks that have run before this one for its sake, with the latest last.

    Trials are left out, since each has a destination of its own.
    """
    owners, left = {submission.id: submission}, set(submission.depends_on)
    jobs: dict[int, JobRecord] = {}
    while new := managed.by_ids(left - jobs.keys()):
        jobs.update((job.id, job) for job in new)
        for each in {job.submission for job in new} - owners.keys():
            owners[each] = managed.submission(each)
            left.update(owners[each].depends_on)
    ended = sorted(jobs.values(), key=lambda job: job.ended or 0)
    counts = [(job, len(owners[job.submission].stages)) for job in ended]
    counts += [(managed.job(submission.first_job), stage)] if stage else []
    return [
        (job, earlier, owners[job.submission].stages[earlier].held.task)
        for job, count in counts
        if owners[job.submission].kind == "job"
        for earlier in range(count)
    ]


def _in(
    mount: Bucket, task: Task, job: JobRecord, stage: int, maker: Task
) -> Iterator[BucketInput]:
    """Yield each of a maker's destinations that the task reads through this mount."""
    names: dict[str, list[str]] = {}
    for result, to in maker.results.items():
        if isinstance(to, Bucket) and is_read(mount, task, to, result):
            names.setdefault(buckets.location(to), []).append(node_paths.top_of_result(result))
    for location, tops in names.items():
        yield BucketInput(location, job.id, job.submitted, stage, tuple(tops))

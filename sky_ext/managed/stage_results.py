"""Hands a pipeline's results on to its later tasks. cluster/handover.py stores them meanwhile."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sky_ext import errors, home
from sky_ext.agent import filesystem
from sky_ext.agent.jobs import outputs
from sky_ext.agent.sync import blocks, placing, signatures
from sky_ext.cluster import collect, handover
from sky_ext.cluster.handover import Kept
from sky_ext.controller.host import Host
from sky_ext.events import Notice, Report, Step
from sky_ext.managed import pipelines
from sky_ext.managed.head import Head, Seen
from sky_ext.remote import transfer
from sky_ext.remote.listing import Listing
from sky_ext.state import managed
from sky_ext.state.jobs import Awaited
from sky_ext.state.machines import Machine
from sky_ext.state.managed import JobRecord, Submission
from sky_ext.task import node_paths
from sky_ext.task.task import Task


class _File(NamedTuple):
    """A file, folder or link that a task is sent."""

    name: str  # It is kept under this name, below the folder of its job.
    target: str  # This is its path on the node, as the task spells it.
    signature: str


def check(machine: Machine) -> None:
    """Raise if the task that this machine is for would lack an earlier one's results."""
    if machine.stage:
        pipeline = managed.owner_of(machine)
        handover.check(pipeline, managed.job(pipeline.first_job), machine.stage)


def is_owed(job: JobRecord) -> bool:
    """Tell whether later tasks need results that are only on the job's machine."""
    return bool(job.attempt and handover.is_expected(job.id, job.attempt.machine))


def keep(submission: Submission, job: JobRecord, seen: Seen, head: Head) -> None:
    """Keep the results of a task that has ended, before they are fetched. Safe to repeat."""
    if job.attempt and seen.job.status == "SUCCEEDED" and submission.stages[1:] and is_owed(job):
        task = submission.stages[job.stage].held.task
        with head.nodes() as nodes:
            where = (job.attempt.key, nodes.rental.name_on_cloud, task.local_results)
            waited = Awaited(*where, drives=task.drives, managed=job.id)
            agent = collect.passive(nodes.head)
            handover.keep(agent, job.attempt.machine, waited, seen.job, seen.was_cut_off)


def send(machine: Machine, host: Host, report: Report) -> None:
    """Send the earlier tasks' results to a machine that has just got its own files."""
    pipeline = managed.owner_of(machine)
    tasks = [stage.held.task for stage in pipeline.stages][: machine.stage + 1]
    if not (pipeline.stages[1:] and any(task.results for task in tasks)):
        return
    root = handover.folder(pipeline.first_job)
    try:
        handover.expect(pipeline, machine.stage, machine.name)
    except OSError as error:
        raise home.unwritable(root, error) from error
    kept = handover.check(pipeline, managed.job(pipeline.first_job), machine.stage)
    files, stale = _merged(tasks, kept, root), pipelines.stale_on_node(tasks)
    if not (files or stale):
        return
    with host.preparing() as nodes:
        if all(nodes.call_all("has_placed", machine=machine.name)):
            return
        size = sum(map(signatures.size, {each.name: each.signature for each in files}.values()))
        report(Step(f"Sending the results of earlier tasks ({size / 1e6:,.1f} MB)"))
        if files:
            transfer.sync(
                nodes.agents, transfer.Upload(_listing(files, root), placing.INCOMING), _refuse
            )
        targets = [[each.name, each.target] for each in files]
        nodes.call_all("place", machine=machine.name, targets=targets, stale=stale)


def _merged(
    tasks: Sequence[Task], kept: Mapping[int, Mapping[str, Kept]], root: Path
) -> list[_File]:
    """Return what the last of these tasks is sent, with parents first. The newest task wins."""
    task, found = tasks[-1], dict[str, _File]()
    for stage, results in kept.items():
        views = [view for path in results for view in _views(tasks, stage, path, results[path])]
        new = {node_paths.full(each.target): each for view in views for each in _files(root, *view)}
        gone = {
            node_paths.full(posixpath.join(place, posixpath.relpath(name, inside)))
            for result, inside, place in views
            for name in result.removed
            if inside == "." or filesystem.is_inside(name, inside)
        }
        gone |= {path for path in new if not signatures.is_folder(new[path].signature)}
        found = {p: each for p, each in found.items() if gone.isdisjoint(_with_parents(p))} | new
    mounts = set(map(node_paths.full, node_paths.shared_mounts(task)))
    return [found[path] for path in sorted(found) if mounts.isdisjoint(_with_parents(path))]


def _views(
    tasks: Sequence[Task], stage: int, path: str, result: Kept
) -> Iterator[tuple[Kept, str, str]]:
    """Yield each part of a result's folder that the last task sees, and its place on the node."""
    if handover.receives(tasks[-1], tasks[stage], path):
        yield result, ".", result.place
    for each in tasks[-1].arrivals:
        if (each.stage, each.result) == (stage, path):
            yield result.as_it_arrives, each.inside, each.place


def _files(root: Path, result: Kept, inside: str, place: str) -> Iterator[_File]:
    """Yield what is in this part of a result, which may be a link such as `latest`."""
    real = os.path.realpath(root)
    top = os.path.realpath(f"{real}/{result.root}/{inside}")
    if not (filesystem.is_inside(top, f"{real}/{result.root}") and os.path.exists(top)):
        return
    if inside != ".":
        yield _File(os.path.relpath(top, real), place, signatures.of(os.lstat(top)))
    for name, signature in handover.files_of(Path(top)).items():
        yield _File(os.path.relpath(f"{top}/{name}", real), posixpath.join(place, name), signature)


def _with_parents(path: str) -> Iterator[str]:
    lead = "/" if path.startswith("/") else ""
    return (lead + each for each in outputs.with_parents(path.lstrip("/")))


def _listing(files: Sequence[_File], root: Path) -> Listing:
    """List the files for a sync, with their folders. No ignore file applies to results."""
    names = sorted({parent for each in files for parent in outputs.with_parents(each.name)})
    return Listing(root, {n: signatures.of(os.lstat(f"{root}/{n}")) for n in (blocks.ROOT, *names)})


def _refuse(event: object) -> None:
    """Turn a sync's warning into an error, since a task must not run on a part of its input."""
    if isinstance(event, Notice) and event.warning:
        raise errors.NodeError(event.text)

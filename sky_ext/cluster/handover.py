"""Keeps the results of a pipeline's tasks where the controller runs, for the tasks after them.

They are kept apart from their destinations, which the user and other jobs may change. Each task of
a job has a folder, which is emptied whenever a new machine is prepared for it or an earlier task.
Its files count only once their record is written, and only while they are as that says.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sky_ext import codec, errors, home
from sky_ext.agent import filesystem
from sky_ext.agent.jobs import outputs
from sky_ext.agent.sync import blocks, signatures
from sky_ext.cluster.fleet import Fleet
from sky_ext.events import ignore
from sky_ext.remote import destinations, download_target, downloads
from sky_ext.remote.connection import Agent
from sky_ext.remote.download_index import DownloadIndex
from sky_ext.state import jobs, machines, managed
from sky_ext.state.jobs import Awaited, Job
from sky_ext.state.managed import JobRecord, Submission
from sky_ext.task import node_paths
from sky_ext.task.spec import Bucket
from sky_ext.task.task import Task

_FOLDER = "stage-results-1"  # The number is the format's version.
_MACHINE, _RECORD = "machine", "kept.json"


@dataclass(frozen=True)
class Kept:
    """One result of a task."""

    root: str  # Its names start in this folder, below that of its job.
    place: str  # On the node, they started in this folder.
    digest: str  # This is of its files' names, sizes and times.
    removed: tuple[str, ...] = ()  # The task found these names there, and deleted them.
    is_apart: bool = False  # Another result has its names, so it arrives in a folder of its own.

    @property
    def as_it_arrives(self) -> Kept:
        """Return the result with the names that it has in its destination."""
        if not self.is_apart:
            return self
        root, apart = os.path.split(self.root)
        return replace(self, root=root, removed=tuple(f"{apart}/{n}" for n in self.removed))


def receives(task: Task, maker: Task, result: str) -> bool:
    """Tell whether a task is sent this result of an earlier one, as it does not mount it."""
    if any(node_paths.is_inside(result, place) for place in node_paths.shared_mounts(task)):
        return False
    if result in task.continued:
        return True
    to = maker.results[result]
    return not (
        isinstance(to, Bucket) and any(node_paths.shows_result(b, to, result) for b in task.buckets)
    )


def wanted(submission: Submission, stage: int, first: int = 0) -> list[str]:
    """Return the results of this task that a later one is sent, from the task `first` on."""
    tasks = [each.held.task for each in submission.stages]
    maker, later = tasks[stage], tasks[max(first, stage + 1) :]
    mounted = {each.result for task in later for each in task.arrivals if each.stage == stage}
    return [p for p in maker.results if p in mounted or any(receives(t, maker, p) for t in later)]


def folder(job_id: int) -> Path:
    return home.path() / _FOLDER / str(job_id)


def expect(submission: Submission, stage: int, machine: str) -> None:
    """Take note that a task is about to run here, which outdates its and later tasks' results."""
    own = folder(submission.first_job)
    for each in range(stage, len(submission.stages)):
        if wanted(submission, each) and not (each == stage and _machine(own, each) == machine):
            home.write(home.folder(_FOLDER, own.name, str(each)) / _MACHINE, "")
            (own / str(each) / _RECORD).unlink(missing_ok=True)
            filesystem.remove(str(own / str(each) / "files"))
    if wanted(submission, stage):
        home.write(own / str(stage) / _MACHINE, machine)


def is_expected(job_id: int, machine: str) -> bool:
    """Tell whether later tasks count on this machine's results, which are not kept yet."""
    if not (found := machines.named(machine)):
        return False
    own = folder(job_id)
    return _machine(own, found.stage) == machine and not (own / str(found.stage) / _RECORD).exists()


def is_due(nodes: Fleet, waited: Awaited, job: Job) -> bool:
    """Tell whether a job on a kept disk has results to `keep`."""
    is_done = job.status == "SUCCEEDED" and waited.managed
    return bool(is_done and is_expected(waited.managed or 0, nodes.rental.name))


def keep(head: Agent, machine: str, waited: Awaited, job: Job, was_cut_off: bool = False) -> None:
    """Download what later tasks need of a task that has succeeded. It resumes after a cut.

    Results that the head no longer has whole are not kept, so that no task runs on a part.
    """
    assert waited.managed
    submission = managed.submission(managed.job(waited.managed).submission)
    own, stage = folder(waited.managed), machines.find(machine).stage
    paths = wanted(submission, stage)
    staged = head.call("result_trees", job_id=job.id, paths=paths)
    trees = {path: staged["trees"][path] for path in paths if path in staged["trees"]}
    if staged["lost"] or len(trees) < len(paths) or (was_cut_off and not all(trees.values())):
        return
    copies = {path: own / str(stage) / "files" / blocks.key(path)[:12] for path in paths}
    try:
        for path, copy in copies.items():
            copy.mkdir(parents=True, exist_ok=True)
            if trees[path]:
                names = destinations.names_of(path)
                downloads.fetch_result(head, trees[path], copy, path, names, ignore)
        kept = {path: _describe(path, copies[path], own, staged) for path in paths}
    except OSError as error:
        hint = "Check its free space and permissions."
        raise errors.SkyExtError(f"Cannot write {own}: {error.strerror}.", hint) from error
    for path in waited.results.keys() & filter(trees.get, paths):
        _seed(copies[path], path, waited)
    home.write(own / str(stage) / _RECORD, json.dumps(codec.encode(kept)))
    with closing(DownloadIndex()) as index:
        index.forget(list(index.under(os.path.realpath(own))))


def check(submission: Submission, job: JobRecord, stage: int) -> dict[int, dict[str, Kept]]:
    """Return the results that the tasks from this one on need of earlier ones, by task and path.

    Raise if any of them is not kept whole.
    """
    found = {}
    for earlier in range(stage):
        # A task that an older release ran has handed nothing on, and its successors expect nothing.
        is_old = not (submission.hands_on or (folder(job.id) / str(earlier)).exists())
        if is_old and submission.has_files:
            continue
        if wanted(submission, earlier, stage):
            if (kept := _read(folder(job.id), earlier)) is None:
                raise _not_kept(submission, job, earlier)
            found[earlier] = kept
    return found


def remove(submission: Submission) -> None:
    if submission.stages[1:]:
        shutil.rmtree(folder(submission.first_job), ignore_errors=True)


def files_of(root: Path) -> dict[str, str]:
    """Return the signatures of all that is in a folder, by name, with parents first."""
    found = {}
    for parent, folders, files in os.walk(root):
        folders.sort()
        for path in (f"{parent}/{name}" for name in sorted(folders + files)):
            found[os.path.relpath(path, root)] = signatures.of(os.lstat(path))
    return found


def _machine(own: Path, stage: int) -> str:
    with suppress(FileNotFoundError):
        return (own / str(stage) / _MACHINE).read_text("utf-8")
    return ""


def _describe(path: str, root: Path, own: Path, staged: Mapping[str, Any]) -> Kept:
    """Return the record of a result whose tree is at `root`."""
    apart = root / outputs.clash_folder(path)
    if is_apart := os.listdir(root) == [apart.name] and not apart.is_symlink():
        root = apart
    names, (place, pattern) = files_of(root), node_paths.split_result(path)
    if names and not any(download_target.covers(pattern, name) for name in names):
        place = node_paths.split_result(path, is_literal=True)[0]  # It only looked like a pattern.
    removed = tuple(map(str, staged.get("removed", {}).get(path, ())))
    return Kept(str(root.relative_to(own)), place, _digest(names), removed, is_apart)


def _digest(files: Mapping[str, str]) -> str:
    versions = (
        each.split(":")[:3] if signatures.is_file(each) else each[0] for each in files.values()
    )
    return blocks.key(*files, *map(str, versions))


def _read(own: Path, stage: int) -> dict[str, Kept] | None:
    """Return a task's kept results by path, or None unless all are as they were kept."""
    with suppress(OSError, ValueError):
        stored = json.loads((own / str(stage) / _RECORD).read_text("utf-8"))
        kept = {path: codec.decode(Kept, each) for path, each in stored.items()}
        if all(_digest(files_of(own / each.root)) == each.digest for each in kept.values()):
            return kept
    return None


def _seed(copy: Path, path: str, waited: Awaited) -> None:
    """Copy a result to where its fetch gathers it, so that it crosses the network only once.

    That fetch compares every file with the head's, and reports any trouble with the destination.
    """
    gathering = destinations.gathering_place(waited.results[path], waited.key, path)
    try:
        destinations.check(waited.results[path], waited.drives)
        filesystem.remove(gathering)
        for name, signature in {".": "d:700", **files_of(copy)}.items():
            source, target = f"{copy}/{name}", os.path.normpath(f"{gathering}/{name}")
            if signatures.is_folder(signature):
                os.makedirs(target, os.stat(source).st_mode)
            elif signatures.is_file(signature):
                filesystem.copy_file(source, target, os.stat(source))
    except (OSError, errors.SkyExtError):
        shutil.rmtree(gathering, ignore_errors=True)


def _not_kept(submission: Submission, job: JobRecord, stage: int) -> errors.UsageError:
    name = submission.stages[stage].held.task.name
    cause = f"The results of {name or f'task {stage + 1}'}, which later tasks need, are not kept."
    again = f"`sky-ext jobs rerun {job.id} --from {name or stage + 1}` makes them again."
    if left := [each for each in jobs.left_by_managed_jobs() if each.managed == job.id]:
        machine = _machine(folder(job.id), stage)
        if machine and is_expected(job.id, machine):
            return errors.UsageError(
                f"{cause} {left[-1].trouble or ''}".strip(),
                f"Fetch them with `{left[-1].command(machine)}`, and run `sky-ext jobs rerun "
                f"{job.id}`. Otherwise {again}",
            )
    return errors.UsageError(cause, again)

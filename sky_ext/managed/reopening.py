"""The controller's part in a rerun: it says what the jobs were, and stores what they are to be.

A submission's jobs share its task, files and machines. So when only some of its trials are changed,
they move to a submission of their own, under the same ids, and the others stay as they are.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sky_ext.cluster import handover
from sky_ext.controller import snapshot
from sky_ext.errors import UsageError
from sky_ext.managed import dependencies, store
from sky_ext.state import jobs as cluster_jobs
from sky_ext.state import machines, managed, rented
from sky_ext.state.machines import FailedRentals
from sky_ext.state.managed import JobRecord, JobStatus, Stage, Submission
from sky_ext.task import changes


@dataclass(frozen=True)
class Past:
    """The jobs of one submission that are to run again, as they are now."""

    submission: Submission
    jobs: tuple[JobRecord, ...]
    stage: int  # They are to start at this task.
    is_whole: bool  # The submission has no other jobs.
    others_run: bool  # Other trials of the sweep have not ended.
    lacks_workdir: bool  # The copy of a workdir that they need is no longer kept.
    pool: Submission | None  # This is the latest version of the pool that they go to.
    left_behind: tuple[int, ...]  # These depend on them, and stay cancelled.


@dataclass(frozen=True)
class Rerun:
    """What the user has approved for the jobs of one submission."""

    submission: int
    ended: Mapping[int, float]  # By id, this is when each job had ended as the user saw it.
    stage: int
    fresh: bool = False
    values: Mapping[str, str] | None = None  # These go over each trial's own.
    stages: tuple[Stage, ...] = ()  # If given, these replace the submission's.
    max_parallel: int = 1  # This and the next go with `stages`.
    trial_gpus: float | None = None


def recall(ids: Sequence[int], start: str | None) -> list[Past]:
    """Describe those of these jobs that can run again. Raise if something that they need is gone.

    With `start`, which names a task, a job that has succeeded can too.
    """
    ended = [job for job in managed.by_ids(ids) if job.outcome]
    ended = [job for job in ended if start or job.status is not JobStatus.SUCCEEDED]
    found, every = [], {job.id for job in ended}
    for submission in map(managed.submission, dict.fromkeys(job.submission for job in ended)):
        jobs = tuple(job for job in ended if job.submission == submission.id)
        stage = _stage_named(submission, jobs[0], start) if start else jobs[0].stage
        dependencies.check_rerun(submission, every)
        lacks_workdir = _check_files(submission, stage)
        handover.check(submission, jobs[0], stage)
        found.append(
            Past(
                submission,
                jobs,
                stage,
                is_whole=sum(managed.statuses(submission).values()) == len(jobs),
                others_run=any(map(managed.has_unfinished, managed.parts(submission))),
                lacks_workdir=lacks_workdir,
                pool=store.open_pool(submission),
                left_behind=tuple(dependencies.left_behind((job.id for job in jobs), every)),
            )
        )
    return found


def files_went() -> UsageError:
    return UsageError("Its files went with the rented controller that ran it.", "Launch it again.")


def _stage_named(submission: Submission, job: JobRecord, start: str) -> int:
    """Return the index of the task with this name, or with this number counted from 1."""
    if submission.kind == "sweep":
        cause = f"The {submission.title} has no stages to start from."
        raise UsageError(cause, "Leave out --from. --fresh starts trials without checkpoints.")
    names = [each.held.task.name for each in submission.stages]
    found = [index for index, name in enumerate(names) if name == start]
    found = found or [index for index in range(len(names)) if str(index + 1) == start]
    if len(found) != 1:
        listed = ", ".join(f"{n} ({name})" if name else str(n) for n, name in enumerate(names, 1))
        how = "several tasks" if found else "no task"
        cause = f"Job {job.id} has {how} {start[:80]!r}."
        raise UsageError(cause, f"Give a name or a number of these: {listed}.")
    if found[0] > job.stage:
        name = names[job.stage] or f"task {job.stage + 1}"
        cause = f"Job {job.id} cannot start at {start}, since {name} has not succeeded."
        raise UsageError(cause, "Leave out --from to go on there.")
    return found[0]


def _check_files(submission: Submission, stage: int) -> bool:
    """Return whether a workdir's copy is gone. Raise for other files, which nothing can replace."""
    tasks = [each.held.task for each in submission.stages[stage:]]
    gone = [(t, path) for t in tasks for path in snapshot.local_paths(t) if not path.exists()]
    if mounts := [path.name for task, path in gone if path != task.workdir]:
        raise UsageError(
            f"The files of {submission.title} are no longer kept, and it mounts {mounts[0]}.",
            "Launch it again.",
        )
    return bool(gone)


def with_own_files(rerun: Rerun) -> Rerun:
    """Give each changed task the files that it keeps, in its new snapshot."""
    return replace(
        rerun, stages=tuple(replace(s, held=snapshot.adopt(s.held)) for s in rerun.stages)
    )


def reopen(rerun: Rerun, secrets: Mapping[str, Mapping[str, str]], now: float) -> None:
    """Make ended jobs start again. Call it in a transaction, with their secrets by handle."""
    submission = managed.submission(rerun.submission)
    found = managed.by_ids(rerun.ended)
    jobs = [j for j in found if (j.submission, j.ended) == (submission.id, rerun.ended[j.id])]
    if len(jobs) < len(found) and (rerun.stages or rerun.values or rerun.fresh):
        cause = f"Another command has rerun {submission.title} meanwhile, so nothing was changed."
        raise UsageError(cause, "See `sky-ext jobs queue`.")
    if not jobs:
        return
    rented.mark_undelivered([submission.id])
    if rerun.stages:
        submission = _revise(submission, rerun, now)
    if _check_files(submission, rerun.stage):
        raise UsageError(f"The files of {submission.title} are no longer kept.", "Launch it again.")
    _wake(submission, now)
    _pin_secrets(managed.submission(submission.id), secrets)
    pool = store.open_pool(submission)
    for job in jobs:
        again = _afresh(job, rerun).at_stage(submission, rerun.stage)
        managed.put_job(
            replace(again, submission=submission.id, pool_version=pool.id if pool else 0)
        )
    if pool:
        managed.change_stage(submission.id, 0, code=pool.stages[0].code)
    for waited in cluster_jobs.left_by_managed_jobs():
        if waited.managed in rerun.ended:
            cluster_jobs.update(replace(waited, is_rerun=True))
    for name in {job.last_machine for job in jobs if job.last_machine}:
        _end_debugging(name)


def starts_afresh(job: JobRecord, stage: int, fresh: bool) -> bool:
    """Return whether a rerun gives up the checkpoints, which are of one unfinished task."""
    return fresh or stage < job.stage or job.status is JobStatus.SUCCEEDED


def mixed_values(job: JobRecord, values: Mapping[str, str]) -> list[str]:
    """Return a warning if a trial's save was made with other values than it is to be shown with."""
    changed = [name for name, old in job.values.items() if values.get(name, old) != old]
    if not (changed and job.saves.last):
        return []
    listed = "; ".join(changes.of_variable(n, [job.values[n]], values[n]) for n in changed)
    return [f"Job {job.id} goes on from a checkpoint of its earlier values ({listed})."]


def _afresh(job: JobRecord, rerun: Rerun) -> JobRecord:
    """Return the job with only what outlasts a rerun."""
    values = {**job.values, **(rerun.values or {})}
    again = JobRecord(job.id, job.submission, job.group, job.rank, job.submitted, values)
    saves = job.saves.afresh() if starts_afresh(job, rerun.stage, rerun.fresh) else job.saves
    again = replace(again, cost=job.cost, saves=saves, history=job.history)
    if saves == job.saves:
        again = replace(again, remarks=tuple((each, True) for each in mixed_values(job, values)))
    if rerun.stage:  # These may be the earlier tasks', which do not run again.
        again = replace(again, metrics=job.metrics, result_paths=job.result_paths)
    return again


def _revise(old: Submission, rerun: Rerun, now: float) -> Submission:
    """Return the submission that has the changed tasks: this one, unless it has other jobs."""
    new = replace(
        old, stages=rerun.stages, max_parallel=rerun.max_parallel, trial_gpus=rerun.trial_gpus
    )
    if sum(managed.statuses(old).values()) > len(rerun.ended):
        made = max(each.machines_made for each in managed.parts(old))
        own = replace(new, since=now, ended=None, machines_made=made, last_lost=None)
        return managed.add_submission(replace(own, missing_secret=None, is_budget_in_doubt=False))
    for held in machines.of(old.owner):  # These have the old files, and were rented for those.
        with machines.changing(held.name) as machine:
            machine.keep_for_debugging(0)
            machine.drain()
    return managed.change_submission(old.id, **vars(new))


def _wake(submission: Submission, now: float) -> None:
    """Give a submission a new start: its limits, its patience and its wait for other jobs."""
    store.wake_pool(submission)
    managed.change_submission(
        submission.id,
        ended=None,
        since=now if submission.ended else submission.since,
        setup_passed=False,
        failed=FailedRentals(),
        halt=None,
        dormant=False,
        has_files=True,
        waits_for=dependencies.waiting_text(submission.depends_on),
    )


def _end_debugging(name: str) -> None:
    """Let a machine go that was kept for jobs which now run again. A lone job gets a new disk."""
    is_needed = any(job.outcome and job.outcome.exit_code for job in managed.last_on(name))
    if (found := machines.named(name)) and found.stays and not is_needed:
        with machines.changing(name) as machine:
            machine.keep_for_debugging(0)
            if machine.owner.kind == "job":
                machine.drain()


def _pin_secrets(submission: Submission, given: Mapping[str, Mapping[str, str]]) -> None:
    """Tie the submission to these values, which must not change under an unfinished trial."""
    stages = []
    for stage in submission.stages:
        held = snapshot.with_fingerprints(stage.held, given.get(stage.held.handle, {}))
        marks = stage.held.fingerprints.items()
        changed = [name for name, mark in marks if held.fingerprints[name] != mark]
        if changed and managed.has_unfinished(submission):
            raise UsageError(
                f"Other trials of {submission.title} still need the {changed[0]} that they were "
                "submitted with.",
                "Wait for them or cancel them, and then rerun with the new value.",
            )
        stages.append(replace(stage, held=held))
    managed.change_submission(submission.id, stages=tuple(stages))

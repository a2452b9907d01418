"""Draws managed jobs: their plan, their table and how they ended."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable, Sequence

from sky_ext import Task
from sky_ext import jobs as api
from sky_ext.cli import outcome, terminal
from sky_ext.cli.progress import Progress
from sky_ext.cli.terminal import duration, money
from sky_ext.errors import LaunchFailed

_MOST_NAMED = 5


def confirmation(
    tasks: Sequence[Task], yes: bool, progress: Progress
) -> Callable[[api.JobsPlan], bool]:
    def confirm(plan: api.JobsPlan) -> bool:
        progress.pause()
        _show(plan, tasks, err=True)
        if not yes:
            price = f" at {money(plan.hourly_cost)}/h" if plan.hourly_cost else ""
            terminal.confirm(f"Launch {plan.name}{price}?")
        return True

    return confirm


def dry_run(plan: api.JobsPlan, tasks: Sequence[Task], output: str) -> int:
    from sky_ext.cli.plan import as_json

    if output == "json":
        plans = [as_json(each) for each in plan.plans]
        costs = {"hourly_cost": round(plan.hourly_cost, 6), "ceiling": round(plan.ceiling, 6)}
        terminal.print_json({**vars(plan), "plans": plans, **costs})
    else:
        _show(plan, tasks, err=False)
    if not all(each.worth_retrying for each in plan.plans):
        raise LaunchFailed("No offer fits the task.", "The plan gives each cloud's reason.")
    return 0


def table(jobs: Sequence[api.ManagedJob], verbose: bool = False, err: bool = False) -> None:
    write = terminal.say if err else terminal.result
    if not jobs:
        write("No managed jobs.")
        return
    headers = ["ID", "NAME", "STATUS", "RECOVERIES", "AGE", "RAN", "COST"]
    headers += [*["CLUSTER", "INFRA"] * verbose, "DETAILS"]
    terminal.table(
        headers,
        [_row(job, verbose) for job in jobs],
        err,
        optional=("AGE", *["RECOVERIES", "RAN"] * verbose),
    )
    for sweep in api.sweeps(jobs):
        counts = ", ".join(f"{count} {status}" for status, count in sweep.counts.items())
        machines = f" on {sweep.machines} machine{'s' * (sweep.machines > 1)}" * bool(
            sweep.machines
        )
        cost = f" Its machines have cost {money(sweep.cost)}." * bool(sweep.cost)
        write(f"Sweep {sweep.name}: {counts}{machines}.{cost}")
    _warnings(jobs)


def named(ids: Sequence[int]) -> str:
    if ids[_MOST_NAMED:]:
        return f"{len(ids)} jobs"
    return f"job{'s' * (len(ids) > 1)} {', '.join(map(str, ids))}"


def detached(jobs: Sequence[api.ManagedJob]) -> None:
    which = shlex.quote(jobs[0].name) if jobs[1:] else jobs[0].id
    purposes = {"queue": "See it:", "logs": "Follow it:", "cancel": "Cancel it:"}
    terminal.hints([(text, f"sky-ext jobs {verb} {which}") for verb, text in purposes.items()])


def ended(jobs: Sequence[api.ManagedJob]) -> int:
    """Say how they went. Returns the exit code of the first that did not succeed.

    Results that are not saved make it 1 at least.
    """
    failed, job = [each for each in jobs if each.status != "SUCCEEDED"], jobs[0]
    if jobs[1:]:
        table(jobs, err=True)
        if failed:
            terminal.hints([("Rerun the failures:", f"sky-ext jobs rerun {shlex.quote(job.name)}")])
    else:
        word = {"SUCCEEDED": "succeeded", "CANCELLED": "was cancelled"}.get(job.status, "failed")
        after = f" after {job.recoveries} recover{'ies' if job.recoveries > 1 else 'y'}"
        how = word + after * bool(job.recoveries) + f": {job.details}" * bool(job.details)
        facts = f" {outcome.summary(job.seconds, job.cost, job.gpu_use)}" * bool(job.started)
        terminal.say(f"Managed job {job.id} {how}.{facts}", fg="red" if failed else "green")
        for text, warning in job.remarks:
            (terminal.warn if warning else terminal.say)(text)
    return (failed[0].exit_code or 1) if failed else int(any(job.unfetched for job in jobs))


def cancelled(jobs: Sequence[api.ManagedJob]) -> int:
    if done := [job.id for job in jobs if job.status == "CANCELLED"]:
        terminal.say(f"Cancelled {named(done)}.")
    if others := [job.id for job in jobs if job.status.is_final and job.id not in done]:
        terminal.say(f"Before the cancel arrived, {named(others)} had ended.")
    _warnings(jobs)
    if left := [job for job in jobs if not job.status.is_final]:
        terminal.warn(
            f"The end of {named([job.id for job in left])} is not confirmed, so a machine may be "
            f"billing. The controller keeps at it. {left[0].details}"
        )
    return int(bool(left))


def _show(plan: api.JobsPlan, tasks: Sequence[Task], err: bool) -> None:
    from sky_ext.cli.plan import show

    write = terminal.say if err else terminal.result
    for each, task in zip(plan.plans, tasks, strict=False):
        show(each, task, err)
    jobs = f"{plan.num_jobs} job{'s' * (plan.num_jobs > 1)}"
    costs = f"{money(plan.hourly_cost)}/h in all, and at most {money(plan.ceiling)}/h"
    if not plan.plans:
        write(f"{jobs} for the pool's workers.")
    elif not plan.num_jobs:
        write(f"Pool: up to {plan.machines} workers, at {costs}.", bold=True)
    elif plan.num_jobs > 1:
        packed = f", {plan.jobs_per_machine} at a time on each" * (plan.jobs_per_machine > 1)
        machines = f"up to {plan.machines} machine{'s' * (plan.machines > 1)} (--max-parallel)"
        write(f"Sweep: {jobs} on {machines}{packed}, at {costs}.", bold=True)
    for notice in plan.notices:
        write(f"- {notice}")
    for warning in plan.warnings:
        terminal.warn(warning)


def _row(job: api.ManagedJob, verbose: bool) -> list[object]:
    details = [f"{name}={shlex.quote(value)}" for name, value in job.values.items()]
    if job.tasks[1:]:
        details.append(f"task {job.task + 1} of {len(job.tasks)}, {job.tasks[job.task]}")
    if job.details:
        details.append(f"({job.details})" if details else job.details)
    ran = duration(job.seconds) if job.started else "-"
    row = [job.id, job.name, job.status, job.recoveries, duration(time.time() - job.submitted)]
    place = [job.cluster or "-", job.infra or "-"] * verbose
    return [*row, ran, money(job.cost), *place, " ".join(details)]


def _warnings(jobs: Sequence[api.ManagedJob]) -> None:
    texts = list(dict.fromkeys(text for job in jobs for text, warning in job.remarks if warning))
    for text in texts[-_MOST_NAMED:]:
        terminal.warn(text)
    if texts[_MOST_NAMED:]:
        terminal.warn(f"There are {len(texts) - _MOST_NAMED} more; see `jobs queue -o json`.")

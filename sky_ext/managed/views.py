"""Describes managed jobs, sweeps and pools as the API returns them, from the records alone."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from sky_ext import on_controller
from sky_ext.cluster import messages
from sky_ext.controller.host import usage_of
from sky_ext.managed import checkpoints, head, outcomes
from sky_ext.state import machines, managed, rentals
from sky_ext.state.jobs import left_by_managed_jobs
from sky_ext.state.machines import KeepCause, Machine, MachinePhase
from sky_ext.state.managed import JobRecord, JobStatus, Outcome, Submission
from sky_ext.state.records import Rental
from sky_ext.state.summaries import JobAttempt, ManagedJob, PoolStatus, Sweep, Worker

_WORKER_STATUS = {
    MachinePhase.PREPARING: "PROVISIONING",
    MachinePhase.RENTING: "PROVISIONING",
    MachinePhase.SETTING_UP: "STARTING",
    MachinePhase.READY: "READY",
}
_RETRIES = (
    "It keeps trying. Once the cause is mended, run `sky-ext jobs queue`, which hands it your "
    "shell's keys and proxy."
)


class _Group:
    """A submission with the machines that run its jobs, read once for all of them."""

    def __init__(self, submission_id: int) -> None:
        self.submission = submission = managed.submission(submission_id)
        self.owner, every = submission, machines.of(submission.owner, past_too=True)
        if submission.in_pool:
            self.owner = (managed.pool(submission.in_pool) or [submission])[-1]
            every = machines.in_group(submission.group(), past_too=True)
        self.machines = {each.name: each for each in every}
        self.live = [each for each in every if each.is_held]
        self.working = any(each.takes_work for each in self.live)
        left = (each for each in left_by_managed_jobs() if each.paths and not each.is_rerun)
        self.unfetched = {(each.managed, each.name_on_cloud): each for each in left}
        self.unfetched_ids = {job_id for job_id, _ in self.unfetched}
        kept = (each for each in every if each.keep or self.unfetched)
        self.rentals = {
            each.name: rental for each in kept if (rental := rentals.cluster(each.name))
        }

    @functools.cached_property
    def cost(self) -> tuple[float, float]:
        return _cost(self.machines.values())

    @functools.cached_property
    def queue_reason(self) -> str:
        """Return why its machines are queued, if none works yet.

        A job that is to be staged shows as queued only after that, when this computer may sleep.
        """
        reasons = (_queue_reason(each, is_staged=not self.owner.pool) for each in self.live)
        return "" if self.working else next(filter(None, reasons), "")

    @functools.cached_property
    def _stranded(self) -> dict[str, str]:
        """Return each machine that bills since its cloud refuses its end, and the words for it."""
        found = {}
        for machine in self.live:
            wait = machine.wait
            if wait and machine.phase is MachinePhase.LEAVING and not _cannot_stop(machine):
                rate = sum(each.meter.rate for each in rentals.all_named(machine.name))
                if rate:
                    bill = f"{machine.name} still bills, at ${rate:.2f}/h."
                    found[machine.name] = f"{bill} The controller is {wait.detail}\n{_RETRIES}"
        return found

    def stranded(self, job: JobRecord) -> dict[str, str]:
        """Return those of an ended job. One that has not ended tells of them as its wait."""
        return {
            name: text
            for name, text in self._stranded.items()
            if job.outcome and (name == job.last_machine or not self.submission.in_pool)
        }

    def kept(self, job: JobRecord) -> Iterator[tuple[str, str]]:
        """Yield each machine that is kept for this job, and the words for how that is now."""
        for name, rental in self.rentals.items():
            machine = self.machines[name]
            is_its = name == job.last_machine or not self.submission.in_pool
            if waiting := self.unfetched.get((job.id, rental.name_on_cloud)):
                cause = f"The results of job {job.id} are not saved. {waiting.trouble}".rstrip()
                fix = f"`{waiting.command(name)}` fetches them."
                yield name, f"{cause} {_kept(machine, rental)}. {fix}"
            elif is_its and machine.keep and machine.keep.cause is not KeepCause.UNFETCHED_RESULTS:
                since = f"{_kept(machine, rental)}, since {machine.keep.detail}"
                yield name, f"{since}. {_advice(machine, rental)}"


def jobs(records: Sequence[JobRecord]) -> list[ManagedJob]:
    """Describe these jobs."""
    groups = {
        submission_id: _Group(submission_id)
        for submission_id in {job.submission for job in records}
    }
    now = time.time()
    return [_job(job, groups[job.submission], now) for job in records]


def sweep(submission: Submission) -> Sweep:
    """Describe a sweep."""
    parts, counts = managed.parts(submission), Counter[str]()
    for part in parts:
        counts.update({status.value: count for status, count in managed.statuses(part).items()})
    every = [each for part in parts for each in machines.of(part.owner, past_too=True)]
    live = sum(each.is_held for each in every)
    return Sweep(submission.first_job, submission.name, dict(counts), live, _cost(every)[0])


def pool(versions: Sequence[Submission]) -> PoolStatus:
    """Describe a pool, given its versions that are not over."""
    latest = versions[-1]
    facts, numbers = latest.pool, {each.id: each.pool.version for each in versions if each.pool}
    assert facts
    every = machines.in_group(latest.group(), past_too=True)
    every = [each for each in every if int(each.owner.id) in numbers]
    live = sorted((each for each in every if each.is_held), key=lambda each: each.created)
    workers = tuple(_worker(each, numbers[int(each.owner.id)]) for each in live)
    status = "STARTING" if live or facts.target else "NO_WORKERS"
    if facts.closing:
        status = "SHUTTING_DOWN"
    elif any(each.takes_work for each in live):
        status = "READY"
    elif latest.halt:
        status = "FAILED"
    waiting = sum(load.jobs for load in managed.loads(latest.group()) if not load.machine)
    size = (facts.target, facts.size.least, facts.size.most)
    cost, details = _cost(every), ""
    if latest.halt:
        details = f"version {facts.version} rents no more workers: {latest.halt.detail}"
    elif latest.is_budget_in_doubt:
        details = _budget_doubt(cost, "JOB")
    return PoolStatus(latest.name, facts.version, status, *size, waiting, workers, cost[0], details)


def _worker(machine: Machine, version: int) -> Worker:
    status = _WORKER_STATUS[machine.phase] if machine.stays else "SHUTTING_DOWN"
    status = "KEPT" if _cannot_stop(machine) else status
    place = machine.placement
    return Worker(
        machine.number,
        machine.name,
        version,
        "NOT_READY" if status == "READY" and machine.wait else status,
        place.offer.infra if place else None,
        place.rate if place else 0.0,
        tuple(job.id for job in managed.jobs_on(machine.name)),
        machine.wait.detail if machine.wait else _queue_reason(machine),
    )


def _queue_reason(machine: Machine, is_staged: bool = False) -> str:
    """Return why a machine is queued before its claim, when its own record does not say so."""
    attempts = rentals.all_named(machine.name) if machine.phase is MachinePhase.RENTING else ()
    queued = (each for each in attempts if each.queued and not (is_staged and _can_stage(each)))
    return next(map(messages.of_queue, queued), "")


def _can_stage(rental: Rental) -> bool:
    """Return whether a queued rental is about to be claimed and given its job."""
    return not rental.entrant and not (rental.nodes and not rental.has_storage_route)


def _job(job: JobRecord, group: _Group, now: float) -> ManagedJob:
    submission, attempt, outcome = group.submission, job.attempt, job.outcome
    machine = group.machines.get(attempt.machine if attempt else job.last_machine or "")
    place = machine.placement if machine else None
    until = machine.seen if machine and (machine.wait or machine.loss) else now
    running = (
        max(0, (attempt.ended or until) - attempt.started) if attempt and attempt.started else 0
    )
    rate = place.rate if place else 0.0
    new_cost = running * attempt.share * rate / 3600 + attempt.traffic if attempt else 0.0
    cost = job.cost + new_cost
    cost, cost_at_most = (cost, cost) if submission.shares_machines else group.cost
    status, waiting, details = _state(job, group, machine)
    restarts, kept = sum(job.restarts.values()), dict(group.kept(job))
    stranded = group.stranded(job)
    if own := [each for each in stranded if each == job.last_machine or not job.last_machine]:
        details = "; ".join(filter(None, (details, f"{own[0]} still bills")))
    has_disk = machine in group.live or job.last_machine in kept
    return ManagedJob(
        id=job.id,
        name=submission.name,
        status=status,
        recoveries=job.recoveries + restarts,
        restarts=restarts,
        exit_code=outcome.exit_code if outcome else None,
        cost=round(cost, 6),
        cost_at_most=round(cost_at_most, 6),
        seconds=round(job.ran + running, 3),
        submitted=job.submitted,
        started=job.started,
        ended=job.ended,
        cause=outcome.cause if outcome else None,
        gpu_use=outcome.gpu_use if outcome else None,
        waiting=waiting,
        details=details,
        values=job.values,
        rank=job.rank,
        sweep=submission.first_job if submission.kind == "sweep" else None,
        pool=submission.in_pool,
        task=job.stage,
        tasks=tuple(each.held.task.name or submission.name for each in submission.stages),
        task_id=head.task_id(submission, job, job.stage),
        cluster=machine.name if machine else None,
        infra=place.offer.infra if place else None,
        remarks=(*job.remarks, *((text, True) for text in (*kept.values(), *stranded.values()))),
        checkpoint=checkpoints.describe(submission, job, now),
        metrics=job.metrics,
        last_error=job.last_error
        if outcome and outcome.cause == "exit" and outcome.exit_code
        else "",
        limit=_limit(outcome),
        code=job.code,
        result_paths=job.result_paths,
        attempts=_attempts(job, group, new_cost),
        kept_on=job.last_machine if job.last_machine in kept else None,
        unfetched=job.results_lost
        or job.id in group.unfetched_ids
        or bool(has_disk and outcome and outcome.unsaved_mounts),
    )


def _limit(outcome: Outcome | None) -> str | None:
    if not (outcome and outcome.cause == "limit"):
        return None
    return outcome.limit or "other"


def _attempts(job: JobRecord, group: _Group, new_cost: float) -> tuple[JobAttempt, ...]:
    """Describe a job's attempts. `new_cost` is that of the one under way."""
    found = [
        JobAttempt(
            *(past.stage, past.machine, past.infra, past.hardware, past.started, past.ended),
            *(past.end, past.reason, past.cost, past.exit_code, past.lost_seconds),
        )
        for past in job.history
    ]
    if (attempt := job.attempt) and attempt.started:
        machine = group.machines.get(attempt.machine)
        offer = machine.placement.offer if machine and machine.placement else None
        place = (attempt.machine, offer.infra if offer else "", offer.machine if offer else "")
        found.append(JobAttempt(job.stage, *place, attempt.started, None, None, "", new_cost))
    if not group.submission.shares_machines:
        found = _with_whole_machines(found, group)
    return tuple(replace(each, cost=round(each.cost, 6)) for each in found)


def _with_whole_machines(attempts: list[JobAttempt], group: _Group) -> list[JobAttempt]:
    """Charge a machine's boot and idle time to its first attempt, as a lone job pays for them."""
    rest = {name: _cost([each])[0] for name, each in group.machines.items()}
    for attempt in attempts:
        rest[attempt.cluster] = rest.get(attempt.cluster, 0.0) - attempt.cost
    return [replace(e, cost=e.cost + max(0.0, rest.pop(e.cluster, 0.0))) for e in attempts]


def _state(job: JobRecord, group: _Group, machine: Machine | None) -> tuple[JobStatus, bool, str]:
    """Return its status, whether it waits, and the words for that."""
    if job.outcome:
        reason = job.outcome.reason
        if job.outcome.exit_code and machine and machine.stays and machine.keep_until > time.time():
            reason += f"; {machine.name} is kept for debugging"
        return job.status, False, reason
    troubled = [each for each in group.live if each.wait and not group.working]
    if job.attempt:
        troubled = [machine] if machine and machine.wait else []
    elif not job.called_off and (waits := group.submission.waits_for):
        return JobStatus.PENDING, True, waits
    elif not job.called_off and group.owner.is_budget_in_doubt:
        owned = machines.of(group.owner.owner, past_too=True)
        return JobStatus.PENDING, True, _budget_doubt(_cost(owned), job.id)
    elif not job.called_off and (missing := group.submission.missing_secret):
        return job.status, True, f"waiting for a secret. {missing}"
    details = job.trouble or next((each.wait.detail for each in troubled if each.wait), "")
    if not (details or job.attempt or job.called_off):
        details = group.queue_reason
    rental = rentals.cluster(machine.name) if job.attempt and machine and machine.loss else None
    if rental and rental.queued and not details:
        details = f"waiting for {rental.name} to start again; it is {messages.of_queue(rental)}"
    if job.attempt and machine and is_unaskable(machine):
        then = "though the job may go on there" if job.called_off else "and runs its jobs again"
        if is_out_of_reach(machine) and not machine.loss:
            details += " The job may well be running. Only if the machine is gone for good:"
        details += f" `sky-ext jobs resume {job.id}` gives that disk up, {then}."
    status = job.status
    if status is JobStatus.RUNNING and machine and machine.phase is MachinePhase.LEAVING:
        status = JobStatus.RECOVERING
    if status is JobStatus.RECOVERING and outcomes.runs_once(group.submission, job):
        ending = "its machine was lost, so it fails once that is confirmed gone"
        return JobStatus.RUNNING, bool(details), details or ending
    if status is JobStatus.PENDING and not group.submission.shares_machines and not troubled:
        status = JobStatus.STARTING if group.live or job.stage else status
    return status, bool(details), details


def is_unaskable(machine: Machine) -> bool:
    """Return whether jobs wait for a machine that will not start or answer, with no outcome."""
    if not (machine.wait and (machine.wait.cause == "start" or is_out_of_reach(machine))):
        return False
    return not any(job.attempt and job.attempt.outcome for job in managed.jobs_on(machine.name))


def is_out_of_reach(machine: Machine) -> bool:
    """Return whether it is the user's own and silent, so that no cloud will say it is gone."""
    is_silent = machine.wait and machine.wait.cause == "network"
    return bool(is_silent and (rental := rentals.cluster(machine.name)) and rental.is_free)


def _cost(every: Iterable[Machine]) -> tuple[float, float]:
    """Return the least and the most that these machines have cost.

    A held one is read from its rentals' meters, since its own record is stale while its step fails.
    """
    least = most = 0.0
    for machine in every:
        spent, unproven = machine.spent, machine.unproven
        if machine.is_held:
            spent, unproven, *_ = usage_of(machine)
        least, most = least + spent, most + spent + unproven
    return round(least, 6), round(most, 6)


def _budget_doubt(cost: tuple[float, float], job: int | str) -> str:
    return (
        f"waiting for your word, since it has cost ${cost[0]:.2f} to ${cost[1]:.2f}: nobody "
        f"saw when a machine went, and the upper end passes max_cost. `sky-ext jobs resume {job}` "
        "counts the lower end, and goes on."
    )


def _cannot_stop(machine: Machine) -> bool:
    return bool(machine.wait and machine.wait.cause == "save")


def _kept(machine: Machine, rental: Rental) -> str:
    if not rental.meter.running:
        return f"{machine.name} is stopped and kept"
    cannot = "cannot be stopped, so it " if _cannot_stop(machine) else ""
    price = "" if rental.is_free else f" at ${rental.running_cost:.2f}/h,"
    return f"{machine.name} {cannot}is still running,{price} and is kept"


def _advice(machine: Machine, rental: Rental) -> str:
    name, start = machine.name, f"{on_controller.command()} start {machine.name}"
    if machine.is_unsaved:
        secrets = "".join(f" --secret {each}" for each in rental.secrets_needed)
        return f"`{start}{secrets}` saves them, and `sky-ext down {name}` then ends it."
    if rental.meter.running and not on_controller.is_here():
        return f"`sky-ext download {name}` gets at its files, and `sky-ext down {name}` ends it."
    return f"`{start} --no-setup` gets at its files, and `sky-ext down {name}` ends it."

"""The records, as the API returns them. Only the state file is read."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence

from sky_ext.managed import changes, specs
from sky_ext.managed.model import ManagedJob, PoolStatus, Sweep, Worker
from sky_ext.state.book import Book
from sky_ext.state.managed import Batch, JobRecord, JobStatus, Machine, MachinePhase
from sky_ext.state.records import Rental

_WORKER_STATUS = {
    MachinePhase.RENTING: "PROVISIONING",
    MachinePhase.SETTING_UP: "STARTING",
    MachinePhase.READY: "READY",
}


class _Crew:
    """A batch with the machines that run its jobs, read once for all of them."""

    def __init__(self, book: Book, batch_id: int) -> None:
        self.batch = batch = book.batch(batch_id)
        where = ("crew = ?", batch.crew()) if batch.in_pool else ("batch = ?", batch.id)
        self.machines = {each.name: each for each in book.machines(*where)}
        self.live = [each for each in self.machines.values() if each.phase < MachinePhase.GONE]
        self.working = any(each.takes_jobs for each in self.live)
        self.unfetched = {(each.managed, each.name_on_cloud): each for each in book.unfetched()}
        self.unfetched_ids = {job_id for job_id, _ in self.unfetched}
        kept = (each for each in self.machines.values() if each.spared or self.unfetched)
        self.rentals = {each.name: rental for each in kept if (rental := book.rental(each.name))}

    def kept(self, job: JobRecord) -> Iterator[tuple[str, str]]:
        """Yield each machine that is kept for this job, and the words for how that is now."""
        for name, rental in self.rentals.items():
            machine = self.machines[name]
            if waiting := self.unfetched.get((job.id, rental.name_on_cloud)):
                cause = f"The results of job {job.id} are not saved. {waiting.trouble}".rstrip()
                fix = f"`{waiting.command(name)}` fetches them."
                yield name, f"{cause} {_kept(machine, rental)}. {fix}"
            elif machine.spared and (name == job.last_machine or not self.batch.in_pool):
                yield name, f"{_kept(machine, rental)}, since {machine.spared}. {_advice(name)}"


def jobs(book: Book, records: Sequence[JobRecord]) -> list[ManagedJob]:
    crews = {batch_id: _Crew(book, batch_id) for batch_id in {job.batch for job in records}}
    now = time.time()
    return [_job(job, crews[job.batch], now) for job in records]


def sweep(book: Book, batch: Batch) -> Sweep:
    counts = Counter(status.value for status in book.statuses("batch = ?", batch.id).values())
    machines = book.machines("batch = ?", batch.id)
    live = sum(each.phase < MachinePhase.GONE for each in machines)
    return Sweep(batch.first_job, batch.name, dict(counts), live, _spent(machines))


def pool(book: Book, versions: Sequence[Batch]) -> PoolStatus:
    latest = versions[-1]
    facts, numbers = latest.pool, {each.id: each.pool.version for each in versions if each.pool}
    assert facts
    machines = [each for each in book.machines("crew = ?", latest.crew()) if each.batch in numbers]
    live = sorted((m for m in machines if m.phase < MachinePhase.GONE), key=lambda m: m.created)
    workers = tuple(_worker(book, each, numbers[each.batch]) for each in live)
    status = "STARTING" if live or facts.target else "NO_WORKERS"
    if facts.closing:
        status = "SHUTTING_DOWN"
    elif any(each.takes_jobs for each in live):
        status = "READY"
    elif facts.failure:
        status = "FAILED"
    waiting = sum(load.jobs for load in book.loads(latest.crew()) if not load.machine)
    size = (facts.target, facts.size.least, facts.size.most)
    details = facts.failure and f"version {facts.version} rents no more workers: {facts.failure}"
    cost = _spent(machines)
    return PoolStatus(latest.name, facts.version, status, *size, waiting, workers, cost, details)


def _worker(book: Book, machine: Machine, version: int) -> Worker:
    status = _WORKER_STATUS[machine.phase] if machine.stays else "SHUTTING_DOWN"
    status = "KEPT" if machine.unstoppable else status
    place = machine.placement
    return Worker(
        machine.number,
        machine.name,
        version,
        "NOT_READY" if status == "READY" and machine.waiting else status,
        place.offer.infra if place else None,
        place.rate if place else 0.0,
        tuple(job.id for job in book.jobs_on(machine.name)),
        machine.trouble,
    )


def _job(job: JobRecord, crew: _Crew, now: float) -> ManagedJob:
    batch, attempt, outcome = crew.batch, job.attempt, job.outcome
    machine = crew.machines.get(attempt.machine if attempt else job.last_machine or "")
    place = machine.placement if machine else None
    running = max(0, (attempt.ended or now) - attempt.started) if attempt and attempt.started else 0
    cost = job.cost + running * attempt.share * place.rate / 3600 if attempt and place else job.cost
    status, waiting, details = _state(job, crew, machine)
    restarts, kept = sum(job.restarts.values()), dict(crew.kept(job))
    has_disk = machine in crew.live or job.last_machine in kept
    return ManagedJob(
        id=job.id,
        name=batch.name,
        status=status,
        recoveries=job.recoveries + restarts,
        restarts=restarts,
        exit_code=outcome.exit_code if outcome else None,
        cost=round(cost if batch.shares_machines else _spent([*crew.machines.values()]), 6),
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
        sweep=batch.first_job if batch.kind == "sweep" else None,
        pool=batch.in_pool,
        task=job.stage,
        tasks=tuple(each.held.task.name or batch.name for each in batch.stages),
        task_id=specs.task_id(batch, job, job.stage),
        cluster=machine.name if machine else None,
        infra=place.offer.infra if place else None,
        remarks=(*job.remarks, *((text, True) for text in kept.values())),
        kept_on=job.last_machine if job.last_machine in kept else None,
        unfetched=job.results_lost
        or job.id in crew.unfetched_ids
        or bool(has_disk and outcome and outcome.unsaved_mounts),
    )


def _state(job: JobRecord, crew: _Crew, machine: Machine | None) -> tuple[JobStatus, bool, str]:
    """Its status, whether it waits, and the words for that."""
    if job.outcome:
        kept = machine and machine.stays and machine.keep_until > time.time()
        note = f"; {machine.name} is kept for debugging" if machine and kept else ""
        return job.status, False, job.outcome.reason + note * bool(job.outcome.exit_code)
    troubled = [each for each in crew.live if each.waiting and not crew.working]
    if job.attempt:
        troubled = [machine] if machine and machine.waiting else []
    details = job.trouble or next((each.trouble for each in troubled), "")
    status = job.status
    if status is JobStatus.RUNNING and machine and machine.phase is MachinePhase.LEAVING:
        status = JobStatus.RECOVERING
    if status is JobStatus.RECOVERING and changes.runs_once(crew.batch, job):
        ending = "its machine was lost, so it fails once that is confirmed gone"
        return JobStatus.RUNNING, bool(details), details or ending
    if status is JobStatus.PENDING and not crew.batch.shares_machines and not troubled:
        status = JobStatus.STARTING if crew.live or job.stage else status
    return status, bool(details), details


def _spent(machines: Sequence[Machine]) -> float:
    """A machine's record is at most a few seconds old while the controller runs."""
    return round(sum(each.spent for each in machines), 6)


def _kept(machine: Machine, rental: Rental) -> str:
    if not rental.meter.running:
        return f"{machine.name} is stopped and kept"
    cannot = "cannot be stopped, so it " * machine.unstoppable
    return f"{machine.name} {cannot}is still running, at ${rental.running_cost:.2f}/h, and is kept"


def _advice(name: str) -> str:
    return (
        f"`sky-ext start {name} --no-setup` gets at its files, and `sky-ext down {name}` ends it."
    )

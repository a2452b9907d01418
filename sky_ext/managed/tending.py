"""A machine that is ready: give it jobs, copy their logs, and collect them as they end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sky_ext import errors
from sky_ext.cluster.unattended.holding import SecretsMissing
from sky_ext.cluster.unattended.sight import Sight
from sky_ext.managed import changes, limits, packing, renting
from sky_ext.managed.port import Answer, Host, Seen
from sky_ext.state import book as books
from sky_ext.state.book import Book
from sky_ext.state.managed import Attempt, Batch, JobRecord, JobStatus, Machine, Outcome

_NOTE_SECONDS = 3.0  # between records of a machine that is merely alive
_MOST_ERRORS = 5
_MOST_EMPTY, _FIRST_TRIALS = 3, 50
_PAUSE = 0.1  # or a talkative job would keep the controller spinning


def tend(machine: Machine, batch: Batch, host: Host) -> float:
    with books.reading() as book:
        wanted = machine.takes_jobs and changes.unplaced(book, machine.crew, 1)
        held = book.jobs_on(machine.name)
    if wanted:
        with books.writing() as book:
            packing.take(book, book.machine(machine.name))
            held = book.jobs_on(machine.name)
    gang = machine.placement and machine.placement.request.num_nodes > 1
    broken = bool(gang and host.look() is Sight.BROKEN)  # first, so that the answer is newer
    answer = host.watch([_attempt(job).key for job in held], 1.0 if held else 0.2)
    for job in held:
        _copy_log(job, answer.jobs.get(_attempt(job).key), machine, batch, host)
    machine, held = _note(machine, held, answer, broken, host)
    _collect(machine, [job for job in held if _attempt(job).outcome], answer, host)
    held = [job for job in held if not (_attempt(job).outcome or _attempt(job).lost)]
    held = _withdraw(machine, held, host)
    unsent = [job for job in held if _attempt(job).key not in answer.jobs and not job.called_off]
    if not machine.draining:
        _arm(machine, batch, unsent, host)
        _submit(machine, batch, unsent, host)
    return 0 if unsent and not any(job.trouble for job in unsent) else _PAUSE


def _attempt(job: JobRecord) -> Attempt:
    assert job.attempt
    return job.attempt


def _copy_log(
    job: JobRecord, seen: Seen | None, machine: Machine, owner: Batch, host: Host
) -> None:
    if seen and seen.job.started:
        if not _attempt(job).started and machine.placement:
            offer, again = machine.placement.offer, f", after recovery {job.recoveries}"
            what = f"task {job.stage + 1} of {len(owner.stages)} " * (len(owner.stages) > 1)
            where = f"{machine.name} ({offer.machine} on {offer.infra})"
            host.remark(job.id, f"running {what}on {where}{again * bool(job.recoveries)}")
        host.copy_log(job.id, _attempt(job).key, seen)


def _note(
    machine: Machine, held: list[JobRecord], answer: Answer, broken: bool, host: Host
) -> tuple[Machine, list[JobRecord]]:
    """Store what the head says. An outcome is safe from here on, whatever its results do."""
    host.lap()
    now, unfit = host.now(), answer.halting or broken or answer.boot != machine.boot
    changed = any(_updated(job, answer, broken, now) != job for job in held)
    due = now - machine.seen > _NOTE_SECONDS or machine.waiting
    if not (changed or due or (unfit and not machine.draining)):
        return machine, held
    spent = host.usage().spent if due else machine.spent
    with books.writing() as book:
        machine = book.change_machine(
            machine.name, seen=answer.asked, spent=spent, waiting=False, waited=0, next_try=0
        )
        book.change_machine(machine.name, trouble="")
        for old in book.jobs_on(machine.name):
            if (job := _updated(old, answer, broken, now)) != old:
                _store(book, job, answer.jobs.get(_attempt(job).key), machine, host)
        if unfit:
            book.change_machine(machine.name, draining=True)
        stage = book.batch(machine.batch).stages[machine.stage]
        if stage.guard != "always" and machine.grant and spent >= machine.grant:
            changes.call_off(book, book.jobs_on(machine.name), limits.out_of_money(stage), now)
            book.change_machine(machine.name, draining=True)
        return book.machine(machine.name), book.jobs_on(machine.name)


def _updated(job: JobRecord, answer: Answer, broken: bool, now: float) -> JobRecord:
    attempt = _attempt(job)
    if attempt.outcome or attempt.lost:
        return job
    if not (seen := answer.jobs.get(attempt.key)):
        gone = replace(attempt, lost="the head has lost its record of the job")
        return replace(job, attempt=gone) if attempt.started else job
    said = seen.job
    attempt = replace(attempt, started=attempt.started or said.started)
    if said.ended and said.started and (seen.in_doubt or said.cause not in ("lost", "stopped")):
        outcome = Outcome(JobStatus(said.status), said.exit_code or 0, said.cause, said.reason)
        outcome = replace(outcome, gpu_use=said.gpu_use, no_results=said.no_results)
        outcome = replace(outcome, unsaved_mounts=said.unsaved_mounts)
        attempt = replace(attempt, ended=said.ended, outcome=outcome)
    elif said.ended or (broken and said.started):
        why = said.reason or "a worker is no longer running"
        attempt = replace(attempt, ended=said.ended or now, lost=why)
    running = attempt.started and not job.called_off
    status = JobStatus.RECOVERING if attempt.lost else JobStatus.RUNNING
    job = replace(job, attempt=attempt, status=status if running else job.status)
    return replace(
        job, started=job.started or attempt.started, restarts=seen.restarts or job.restarts
    )


def _store(book: Book, job: JobRecord, seen: Seen | None, machine: Machine, host: Host) -> None:
    attempt, batch, now = _attempt(job), book.batch(job.batch), host.now()
    book.put_job(job)
    outcome = attempt.outcome
    if attempt.lost and not attempt.started:  # it was only queued there
        changes.requeue(book, job, machine, now)
    elif attempt.lost:
        spot = bool(machine.placement and machine.placement.offer.spot)
        book.change_machine(machine.name, draining=True, lost=attempt.lost, explained=spot)
    elif outcome and outcome.status is JobStatus.FAILED_SETUP and batch.kind == "sweep":
        _setup_failed(book, job, batch, machine, host)
    elif (
        seen and (seen.job.status in ("RUNNING", "SUCCEEDED", "FAILED")) and not batch.setup_passed
    ):
        book.change_batch(batch.id, setup_passed=True, failures=0)
    if outcome and outcome.no_results and batch.kind == "sweep":
        _end_if_hopeless(book, batch, now)
    failed = outcome and outcome.status in (JobStatus.FAILED, JobStatus.FAILED_SETUP)
    if failed and (keep := batch.stages[job.stage].recovery.keep_failed):
        book.change_machine(machine.name, keep_until=now + keep)


def _setup_failed(book: Book, job: JobRecord, batch: Batch, machine: Machine, host: Host) -> None:
    """The trials share their setup, so one that has never worked would fail for all."""
    outcome = _attempt(job).outcome
    assert outcome
    if not batch.setup_passed:
        reason = f"the setup that the trials share failed in job {job.id}"
        others = [each for each in changes.of_batch(book, batch) if each.id != job.id]
        waiting = [each for each in others if not (each.attempt and each.attempt.started)]
        changes.call_off(book, waiting, replace(outcome, cause=None, reason=reason), host.now())
    elif not machine.draining:
        renting.failed(book, machine, outcome, host)


def _end_if_hopeless(book: Book, batch: Batch, now: float) -> None:
    """When the first trials all make none of their results, the task has the wrong paths.

    They count in the order of their ids, since a trial that gives up early also ends early.
    """
    empty = []
    for job in book.jobs("batch = ?", batch.id, most=_FIRST_TRIALS):
        outcome = job.outcome or (job.attempt and job.attempt.outcome)
        if not outcome or outcome.status is JobStatus.SUCCEEDED:
            return
        empty += [job.id] if outcome.no_results else []
        if len(empty) == _MOST_EMPTY:
            reason = f"the first trials made none of their results; see job {empty[0]}"
            others = changes.of_batch(book, batch)
            waiting = [each for each in others if not (each.attempt and each.attempt.started)]
            changes.call_off(book, waiting, replace(changes.CANCELLED, reason=reason), now)
            return


def _collect(machine: Machine, ended: Sequence[JobRecord], answer: Answer, host: Host) -> None:
    with books.reading() as book:
        batches = {job.batch: book.batch(job.batch) for job in ended}
    fetched, collected, discarded, unsafe, unsaved = {}, [], [], "", set()
    for job in ended:
        batch, seen = batches[job.batch], answer.jobs.get(_attempt(job).key)
        try:
            fetched[job.id] = host.fetch(batch, job, seen) if seen else []
        except errors.NodeUnreachable:
            raise
        except errors.SkyExtError as error:
            if _count_error(machine, job, f"its results are not here yet. {error.message}", host):
                host.leave_results(batch, job, error.message)
                fetched[job.id] = []
            continue
        if seen and seen.unsaved:
            host.leave_results(batch, job, "Their bucket has not taken them.")
            unsaved.add(job.id)
        elif seen and seen.job.no_results:
            collected.append(seen)
            unsafe = f"job {job.id} made none of its results, and may have written them elsewhere"
        elif seen:
            collected.append(seen)
            kept = seen.job.exit_code and batch.stages[job.stage].recovery.keep_failed
            discarded += [] if kept else [seen]
    if not fetched:
        return
    with books.writing() as book:
        if unsafe:
            book.change_machine(machine.name, spared=unsafe)
        for job in book.jobs_on(machine.name):
            if job.id in fetched:
                job = replace(job, remarks=(*job.remarks, *fetched[job.id]))
                job = _held_back(job, batches[job.batch]) if job.id in unsaved else job
                changes.conclude(book, job, machine, host.now())
    host.settle(collected, discarded)


def _held_back(job: JobRecord, batch: Batch) -> JobRecord:
    """Fail a pipeline whose next task would find older files in a bucket than this one made."""
    attempt = _attempt(job)
    if not attempt.outcome or attempt.outcome.exit_code or job.stage + 1 == len(batch.stages):
        return job
    reason = f"task {job.stage + 1} succeeded, but its results did not reach their bucket"
    outcome = replace(attempt.outcome, status=JobStatus.FAILED, exit_code=1, reason=reason)
    return replace(job, attempt=replace(attempt, outcome=outcome))


def _withdraw(machine: Machine, held: list[JobRecord], host: Host) -> list[JobRecord]:
    """Returns the jobs that stay."""
    with books.reading() as book:
        surplus = packing.surplus(book, machine, held)
    back: list[str] = []
    for jobs, started_too in (([job for job in held if job.called_off], True), (surplus, False)):
        if jobs:
            back += host.withdraw([_attempt(job).key for job in jobs], started_too)
    if back:
        with books.writing() as book:
            for job in book.jobs_on(machine.name):
                if _attempt(job).key in back:
                    changes.requeue(book, job, machine, host.now())
    leaving = {job.id for job in surplus}
    return [job for job in held if _attempt(job).key not in back and job.id not in leaving]


def _arm(machine: Machine, batch: Batch, unsent: Sequence[JobRecord], host: Host) -> None:
    left = limits.seconds_left(batch, unsent[0]) if unsent and not batch.shares_machines else None
    wanted = limits.of_machine(
        batch.stages[machine.stage], machine, left and left + host.usage().ran
    )
    if wanted != machine.armed:
        host.arm(wanted)
        with books.writing() as book:
            book.change_machine(machine.name, armed=wanted)


def _submit(machine: Machine, owner: Batch, unsent: Sequence[JobRecord], host: Host) -> None:
    for batch_id in dict.fromkeys(job.batch for job in unsent):
        jobs = [job for job in unsent if job.batch == batch_id]
        with books.writing() as book:
            batch = book.batch(batch_id)
            changes.note_sent(book, jobs)
        try:
            host.submit(owner, [(batch, job) for job in jobs])
        except errors.NodeUnreachable:
            raise
        except errors.SkyExtError as error:
            text = " ".join(str(error).split()).rstrip(".")
            patient = isinstance(error, SecretsMissing)
            if _count_error(machine, jobs[0], text, host, batch if patient else None):
                how = Outcome(JobStatus.FAILED_PRECHECKS, 1, None, text)
                with books.writing() as book:
                    changes.call_off(book, [book.job(job.id) for job in jobs], how, host.now())


def _count_error(
    machine: Machine, job: JobRecord, trouble: str, host: Host, patient: Batch | None = None
) -> bool:
    """Returns whether to give up. A secret is waited for, but not on a machine that bills."""
    with books.writing() as book:
        job = book.job(job.id)
        count = _attempt(job).errors + 1
        book.put_job(replace(job, attempt=replace(_attempt(job), errors=count), trouble=trouble))
        book.change_machine(machine.name, next_try=host.now() + min(2**count / 2, 30))
        if patient and not patient.in_pool:
            book.change_machine(machine.name, draining=count >= _MOST_ERRORS or machine.draining)
            return False
    return count >= _MOST_ERRORS

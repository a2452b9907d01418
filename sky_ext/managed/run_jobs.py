"""Runs jobs on a machine that answers: places them, copies their logs, and collects them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from sky_ext import errors, waiting
from sky_ext.cluster.cloud_state import Verdict
from sky_ext.controller.host import Host
from sky_ext.controller.machine import in_a_line
from sky_ext.controller.snapshot import SecretsMissing
from sky_ext.managed import allocation, outcomes, result_paths, stage_results
from sky_ext.managed.head import SETUP_KEY, Answer, Head, Seen, code_of
from sky_ext.state import database, machines, managed
from sky_ext.state.machines import FailedRentals, KeepCause, Loss, LossCause, Machine, MachinePhase
from sky_ext.state.managed import Attempt, JobRecord, JobStatus, Outcome, Remark, Submission

_NOTE_SECONDS = 3.0  # A machine that is merely alive is recorded this seldom.
_MOST_ERRORS = 5
_ERROR_PAUSES = (1.0, 30.0)
_MOST_EMPTY, _FIRST_TRIALS = 3, 50
_NO_WORKER = "a worker is no longer running"
_PAUSE = 0.1  # Without it, a talkative job would keep the controller spinning.


def tend(machine: Machine, host: Host, head: Head) -> float:
    """Take one round, and return the seconds until the next."""
    with head.round():
        owner = managed.owner_of(machine)
        if machine.phase is MachinePhase.SETTING_UP:
            return _set_up(machine, owner, host, head)
        if machine.takes_work and managed.unplaced(machine.group, 1):
            with database.transaction():
                allocation.take_jobs(machines.find(machine.name))
        held = managed.jobs_on(machine.name)
        is_broken = _lacks_worker(machine, host)  # This comes first, so that the answer is newer.
        was_watched = host.is_watched()
        answer = head.watch([_attempt(job).key for job in held], 1.0 if held else 0.2)
        for job in held:
            _copy_log(job, answer.jobs.get(_attempt(job).key), machine, owner, head)
        cause = _cause_of_losses(machine, held, answer, was_watched, host)
        is_hit = answer.has_notice or is_broken or answer.boot != machine.boot
        is_hit = is_hit or any(seen.job.cause == "lost" for seen in answer.jobs.values())
        is_untold = not all(_attempt(job).loss or _attempt(job).outcome for job in held)
        news = _News(answer, cause, is_broken, host.why_lost() if is_hit and is_untold else "")
        machine, held = _note(machine, held, news, host)
        saved = [job for job in held if not _attempt(job).may_save]
        _collect(machine, [job for job in saved if _attempt(job).outcome], answer, host, head)
        _move(machine, saved, host)
        held = [job for job in held if not (_attempt(job).outcome or _attempt(job).loss)]
        held = _withdraw(machine, held, head)
        unsent = [
            job for job in held if _attempt(job).key not in answer.jobs and not job.called_off
        ]
        if not machine.draining:
            _arm(machine, owner, unsent, host, head)
            _submit(machine, owner, unsent, host, head)
        return 0 if unsent and not any(job.trouble for job in unsent) else _PAUSE


def _set_up(machine: Machine, pool: Submission, host: Host, head: Head) -> float:
    """Run a pool's setup on a new worker, as a job of its own."""
    was_watched = host.is_watched()
    answer = head.watch([SETUP_KEY], 1.0)
    if not (seen := answer.jobs.get(SETUP_KEY)) and answer.boot == machine.boot:
        head.set_up(pool.stages[0])
        return 0
    if seen:
        head.copy_log(None, SETUP_KEY, seen)
    with machines.changing(machine.name) as machine:
        machine.answered(answer.asked)
        if seen and seen.job.status == "SUCCEEDED":
            machine.advance(MachinePhase.READY)
            failed = managed.submission(pool.id).failed
            managed.change_submission(pool.id, failed=replace(failed, failures=0))
        elif seen and seen.job.ended and seen.job.cause == "exit":
            machine.lose(Loss(LossCause.UNPREPARED, seen.job.reason))
        elif not seen or seen.job.ended:
            why = seen.job.reason if seen else "it restarted"
            machine.lose(Loss(_head_cause(answer, was_watched), f"during setup, {why}"))
    return 0.2


class _News(NamedTuple):
    answer: Answer
    cause: LossCause  # This is the cause of any loss that the answer tells of.
    is_broken: bool  # The cloud says that a worker is no longer running.
    why: str = ""  # This is the cloud's own reason for a loss, where it gives one.


def _lacks_worker(machine: Machine, host: Host, fresh: bool = False) -> bool:
    if not (machine.placement and machine.placement.request.num_nodes > 1):
        return False
    with suppress(errors.CloudError, errors.PluginError, errors.UsageError):
        return host.look(fresh) is Verdict.BROKEN
    return False


def _cause_of_losses(
    machine: Machine, held: list[JobRecord], answer: Answer, was_watched: bool, host: Host
) -> LossCause:
    if answer.is_offline and answer.boot != machine.boot:
        with suppress(errors.CloudError, errors.PluginError, errors.UsageError):
            return LossCause.TAKEN if host.look() is Verdict.PREEMPTED else LossCause.STOPPED
        return LossCause.STOPPED
    cause = _head_cause(answer, was_watched)
    unsettled = [_attempt(job).key for job in held if not _attempt(job).loss]
    said = [answer.jobs[key].job for key in unsettled if key in answer.jobs]
    is_new = any(job.cause == "lost" for job in said)
    if cause is LossCause.CRASHED and _lacks_worker(machine, host, fresh=is_new):
        return LossCause.STOPPED
    return cause


def _head_cause(answer: Answer, was_watched: bool) -> LossCause:
    """Return why the head lost its work. One that went unwatched may have been preempted."""
    if answer.has_notice:
        return LossCause.TAKEN
    return LossCause.CRASHED if was_watched else LossCause.STOPPED


def _attempt(job: JobRecord) -> Attempt:
    assert job.attempt
    return job.attempt


def _copy_log(
    job: JobRecord, seen: Seen | None, machine: Machine, owner: Submission, head: Head
) -> None:
    if not (seen and seen.job.started):
        return
    if not _attempt(job).started and machine.placement:
        offer = machine.placement.offer
        what = f"task {job.stage + 1} of {len(owner.stages)} " if owner.stages[1:] else ""
        again = f", after recovery {job.recoveries}" if job.recoveries else ""
        head.remark(
            job.id, f"running {what}on {machine.name} ({offer.machine} on {offer.infra}){again}"
        )
    head.copy_log(job.id, _attempt(job).key, seen)


def _note(
    machine: Machine, held: list[JobRecord], news: _News, host: Host
) -> tuple[Machine, list[JobRecord]]:
    """Store what the head says. An outcome is safe from here on, whatever its results do."""
    host.lap()
    now, answer = host.now(), news.answer
    has_restarted = answer.boot != machine.boot
    is_unfit = answer.is_halting or answer.has_notice or news.is_broken or has_restarted
    owner = managed.owner_of(machine)
    has_changed = any(_updated(job, owner, news, now) != job for job in held)
    is_due = not 0 <= now - machine.seen < _NOTE_SECONDS or machine.wait
    if not (has_changed or is_due or (is_unfit and not machine.draining)):
        return machine, held
    usage, last_seen = host.usage(), machine.seen
    with database.transaction():
        with machines.changing(machine.name) as machine:
            machine.answered(answer.asked)
            machine.metered(usage.spent, usage.unproven)
        for old in managed.jobs_on(machine.name):
            if (job := _updated(old, owner, news, now)) != old:
                _store(job, answer.jobs.get(_attempt(job).key), machine, has_restarted, now)
        with machines.changing(machine.name) as machine:
            _share_traffic(machine, usage.traffic, last_seen, now)
            if news.why:
                machine.interrupt(Loss(news.cause, news.why))
            elif answer.has_notice:
                why = answer.why_notice.rstrip(".") or "its cloud gave notice that it is taking it"
                machine.interrupt(Loss(news.cause, why))
            elif has_restarted and answer.is_offline:
                machine.interrupt(Loss(news.cause, host.ending()))
            elif has_restarted or news.is_broken:
                machine.interrupt(Loss(news.cause, "it restarted" if has_restarted else _NO_WORKER))
            elif is_unfit:
                machine.drain()
            stage = managed.owner_of(machine).stages[machine.stage]
            if stage.accept_unenforced and machine.grant and usage.spent >= machine.grant:
                how = outcomes.of_halt(allocation.budget_halt(stage))
                outcomes.call_off(managed.jobs_on(machine.name), how, now)
                machine.drain()
        return machine, managed.jobs_on(machine.name)


def _share_traffic(machine: Machine, counted: float, since: float, now: float) -> None:
    """Charge the machine's new traffic to its jobs, by how much of it each has used `since`."""

    def weight(attempt: Attempt) -> float:
        seconds = (attempt.ended or now) - max(attempt.started, since) if attempt.started else 0
        return max(seconds, 0) * attempt.share

    if (new := counted - machine.traffic) <= 0:
        return
    machine.traffic_charged(counted)
    ran = [job for job in managed.jobs_on(machine.name) if weight(_attempt(job))]
    whole = sum(weight(_attempt(job)) for job in ran)
    for job in ran:
        attempt = _attempt(job)
        part = attempt.traffic + new * weight(attempt) / whole
        managed.put_job(replace(job, attempt=replace(attempt, traffic=part)))


def _updated(job: JobRecord, owner: Submission, news: _News, now: float) -> JobRecord:
    """Return the job with what the head says of its attempt."""
    attempt = _attempt(job)
    if attempt.outcome or attempt.loss:
        return job
    if not (seen := news.answer.jobs.get(attempt.key)):
        loss = Loss(news.cause, "the head has lost its record of the job")
        return replace(job, attempt=replace(attempt, loss=loss)) if attempt.started else job
    said = seen.job
    attempt = replace(attempt, started=attempt.started or said.started, has_exited=seen.has_exited)
    attempt = replace(attempt, run_began=attempt.run_began or seen.run_began)
    attempt = replace(attempt, is_staged=attempt.is_staged or news.answer.is_offline)
    if said.ended and seen.moves:
        attempt = replace(attempt, ended=said.ended, loss=Loss(LossCause.FAULTY, said.reason))
    elif said.ended and said.started and (seen.in_doubt or said.cause not in ("lost", "stopped")):
        outcome = Outcome.of(said)
        attempt = replace(attempt, ended=said.ended, outcome=outcome, must_upload=seen.unsaved)
    elif said.ended or (news.is_broken and said.started):
        loss = Loss(news.cause, news.why or said.reason or _NO_WORKER)
        attempt = replace(attempt, ended=said.ended or now, loss=loss)
    status = job.status
    if attempt.started and not job.called_off:
        status = JobStatus.RECOVERING if attempt.loss and not seen.moves else JobStatus.RUNNING
    job = replace(job, attempt=attempt, status=status, started=job.started or attempt.started)
    if attempt.started:
        # Only an outcome has anything to say of the file, so a running job is spared the look-up.
        task = (
            managed.submission(job.submission).stages[job.stage].held.task
            if attempt.outcome
            else None
        )
        job = seen.reading.applied(job, attempt.outcome, task.metrics if task else None)
        job = replace(job, code=code_of(owner, job))
    return replace(job, restarts=seen.restarts or job.restarts)


def _store(
    job: JobRecord, seen: Seen | None, machine: Machine, has_restarted: bool, now: float
) -> None:
    """Store a job that has changed, and what that means for its machine and its submission."""
    attempt, submission = _attempt(job), managed.submission(job.submission)
    if attempt.outcome and attempt.outcome.cause == "limit" and allocation.is_cut_short(machine):
        loss = Loss(LossCause.TAKEN, "its part of max_cost is spent")
        job = replace(job, attempt=(attempt := replace(attempt, outcome=None, loss=loss)))
    managed.put_job(job)
    outcome = attempt.outcome
    with machines.changing(machine.name) as machine:
        if attempt.loss and not attempt.started:  # It was only queued there.
            outcomes.take_back(job)
        elif attempt.loss and attempt.loss.cause is LossCause.FAULTY:
            machine.drain()
            offer = machine.placement.offer if machine.placement else None
            managed.change_submission(int(machine.owner.id), last_lost=offer)
        elif attempt.loss:
            machine.interrupt(attempt.loss)
        elif outcome and outcome.status is JobStatus.FAILED_SETUP and submission.kind == "sweep":
            _setup_failed(job, outcome, submission, machine, now)
        elif seen and seen.job.status in ("RUNNING", "SUCCEEDED", "FAILED"):
            managed.change_submission(submission.id, setup_passed=True)
        if outcome and (outcome.unsaved_mounts or has_restarted):
            machine.holds_unsaved_mounts()
        has_failed = outcome and outcome.status in (JobStatus.FAILED, JobStatus.FAILED_SETUP)
        if has_failed and (keep := submission.stages[job.stage].recovery.keep_failed):
            machine.keep_for_debugging(now + keep)
    if outcome and outcome.no_results and submission.kind == "sweep":
        _end_if_hopeless(submission, now)


def _move(machine: Machine, held: Sequence[JobRecord], host: Host) -> None:
    """Give up the places of the jobs that are to restart elsewhere, while the others run on."""
    for job in held:
        if (loss := _attempt(job).loss) and loss.cause is LossCause.FAULTY:
            with database.transaction():
                outcomes.recover(managed.job(job.id), machine, loss, host.now())


def _setup_failed(
    job: JobRecord, outcome: Outcome, sweep: Submission, machine: Machine, now: float
) -> None:
    """End a sweep whose shared setup has never worked. Otherwise the machine may be at fault."""
    if sweep.setup_passed:
        machine.interrupt(Loss(LossCause.UNPREPARED, outcome.reason))
        return
    reason = f"the setup that the trials share failed in job {job.id}"
    outcomes.call_off(_unstarted(sweep), replace(outcome, cause=None, reason=reason), now)


def _end_if_hopeless(sweep: Submission, now: float) -> None:
    """End a sweep whose first trials all made none of their results, since its paths are wrong.

    They count in the order of their ids, since a trial that gives up early also ends early.
    """
    empty = []
    for job in managed.jobs_of(sweep, _FIRST_TRIALS):
        outcome = job.outcome or (job.attempt and job.attempt.outcome)
        if not outcome or outcome.status is JobStatus.SUCCEEDED:
            return
        if outcome.no_results:
            empty.append(job.id)
        if len(empty) == _MOST_EMPTY:
            reason = f"the first trials made none of their results; see job {empty[0]}"
            outcomes.call_off(_unstarted(sweep), replace(outcomes.CANCELLED, reason=reason), now)
            return


def _unstarted(sweep: Submission) -> list[JobRecord]:
    return [
        job for job in managed.unfinished_of(sweep) if not (job.attempt and job.attempt.started)
    ]


class _Collected(NamedTuple):
    """What became of an ended job's results."""

    remarks: Sequence[Remark] = ()
    is_unsaved: bool = False  # Some are not in their bucket, and wait on the machine.
    are_lost: bool = False
    are_misplaced: bool = False  # The job made none, and may have written them elsewhere.
    paths: Mapping[str, str] = {}  # They have arrived there, by their declared paths.


def _collect(
    machine: Machine, ended: Sequence[JobRecord], answer: Answer, host: Host, head: Head
) -> None:
    """Fetch the results of the jobs that have ended, and then conclude those jobs."""
    done: dict[int, _Collected] = {}
    at_home, discarded = [], []
    for job in ended:
        submission, seen = managed.submission(job.submission), answer.jobs.get(_attempt(job).key)
        stage = submission.stages[job.stage]
        if not seen:  # The head has lost its record.
            done[job.id] = _Collected(
                are_lost=bool(stage.held.task.local_results) or stage_results.is_owed(job)
            )
            continue
        try:
            done[job.id] = collected = _fetch(submission, job, seen, head)
        except errors.NodeUnreachable:
            raise
        except errors.SkyExtError as error:
            if _count_error(machine, job, f"its results are not here yet. {error.message}", host):
                head.leave_results(submission, job, error.message)
                done[job.id] = _Collected(is_unsaved=seen.unsaved)
            continue
        if collected.is_unsaved:
            head.leave_results(submission, job, "Their bucket has not taken them.")
            continue
        if not collected.are_lost:  # The head clears the checkpoints of a job that is home.
            at_home.append(seen)
        if not (collected.are_misplaced or (seen.job.exit_code and stage.recovery.keep_failed)):
            discarded.append(seen)
    if done:
        with machines.changing(machine.name) as machine:
            for job in ended:
                if job.id in done and (seen := answer.jobs.get(_attempt(job).key)):
                    result_paths.follow_moves(job, seen.uploads)
            for job in managed.jobs_on(machine.name):
                if job.id in done:
                    _conclude(job, done[job.id], machine, host.now())
        head.settle(at_home, discarded)


def _fetch(submission: Submission, job: JobRecord, seen: Seen, head: Head) -> _Collected:
    stage_results.keep(submission, job, seen, head)
    fetched = head.fetch(submission, job, seen)
    is_unsaved = seen.unsaved and not head.upload(submission, job, seen)
    are_lost = fetched.was_wiped or (fetched.is_missing and seen.was_cut_off)
    paths = {**fetched.paths, **result_paths.in_buckets(job, seen.uploads)}
    remarks = list(fetched.remarks)
    # This comes before the job is concluded, since its machine may then leave at once.
    if seen.job.status == "SUCCEEDED" and not (is_unsaved or are_lost):
        remarks += head.clear_checkpoints(submission, job)
    return _Collected(remarks, is_unsaved, are_lost, seen.job.no_results, paths)


def _conclude(job: JobRecord, collected: _Collected, machine: Machine, now: float) -> None:
    """End a job whose results are home or cannot be, and note that as progress."""
    submission = managed.submission(job.submission)
    job = replace(job, remarks=(*job.remarks, *collected.remarks))
    job = replace(job, result_paths={**job.result_paths, **collected.paths})
    if collected.are_lost:
        job = outcomes.without_results(job, Loss(LossCause.STOPPED, "it went off"))
    attempt = _attempt(job)
    if attempt.loss:
        machine.interrupt(attempt.loss)
        managed.put_job(job)
        return
    assert attempt.outcome
    if attempt.outcome.status is not JobStatus.FAILED_SETUP and attempt.outcome.cause != "lost":
        machine.progressed()
        for each in {submission.id, int(machine.owner.id)}:
            managed.change_submission(each, failed=FailedRentals())
    if collected.are_misplaced:
        why = f"job {job.id} made none of its results, and may have written them elsewhere"
        machine.keep_disk(KeepCause.MISPLACED_RESULTS, why)
    attempt = replace(attempt, must_upload=collected.is_unsaved)
    outcomes.conclude(replace(job, attempt=attempt), machine, now)


def _withdraw(machine: Machine, held: list[JobRecord], head: Head) -> list[JobRecord]:
    """Cancel the jobs that are called off, and take back surplus ones. Return those that stay."""
    with database.snapshot():
        surplus = allocation.surplus_jobs(machine, held)
    back: list[str] = []
    for jobs, started_too in (([job for job in held if job.called_off], True), (surplus, False)):
        if jobs:
            back += head.withdraw([_attempt(job).key for job in jobs], started_too)
    _take_back(machine, back)
    leaving = {job.id for job in surplus}
    return [job for job in held if _attempt(job).key not in back and job.id not in leaving]


def _take_back(machine: Machine, keys: Sequence[str]) -> None:
    if keys:
        with database.transaction():
            for job in managed.jobs_on(machine.name):
                if _attempt(job).key in keys:
                    outcomes.take_back(job)


def _arm(
    machine: Machine, owner: Submission, unsent: Sequence[JobRecord], host: Host, head: Head
) -> None:
    """Arm the machine's part of its owner's limits, if that has changed."""
    left = (
        allocation.seconds_left(owner, unsent[0]) if unsent and not owner.shares_machines else None
    )
    wanted = allocation.machine_limits(
        owner.stages[machine.stage], machine, left and left + host.usage().ran
    )
    if wanted != machine.armed:
        head.arm(wanted)
        with machines.changing(machine.name) as machine:
            machine.arm(wanted)


def _submit(
    machine: Machine, owner: Submission, unsent: Sequence[JobRecord], host: Host, head: Head
) -> None:
    for submission in map(managed.submission, dict.fromkeys(job.submission for job in unsent)):
        jobs = [job for job in unsent if job.submission == submission.id]
        with database.transaction():
            outcomes.note_sent(jobs)
        try:
            head.submit(owner, submission, jobs)
        except errors.NodeUnreachable:
            raise
        except SecretsMissing as error:  # It waits, but on no machine, since that would bill.
            managed.change_submission(submission.id, missing_secret=in_a_line(error))
            _take_back(machine, head.withdraw([_attempt(job).key for job in jobs], False))
        except errors.SkyExtError as error:
            if _count_error(machine, jobs[0], in_a_line(error), host):
                how = Outcome(JobStatus.FAILED_PRECHECKS, 1, None, in_a_line(error))
                with database.transaction():
                    outcomes.call_off(managed.by_ids(job.id for job in jobs), how, host.now())


def _count_error(machine: Machine, job: JobRecord, trouble: str, host: Host) -> bool:
    """Count a failed submit or fetch, and return whether to give up."""
    with machines.changing(machine.name) as machine:
        job = managed.job(job.id)
        count = _attempt(job).errors + 1
        managed.put_job(replace(job, attempt=replace(_attempt(job), errors=count), trouble=trouble))
        machine.postpone(host.now(), waiting.backoff(count, *_ERROR_PAUSES))
    return count >= _MOST_ERRORS

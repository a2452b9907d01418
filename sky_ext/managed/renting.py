"""Getting a machine: the launcher's first three steps, and a pool worker's setup."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from sky_ext import errors
from sky_ext.cluster.unattended.holding import SecretsMissing
from sky_ext.cluster.unattended.sight import Sight
from sky_ext.managed import changes, limits
from sky_ext.managed.port import SETUP_KEY, Host
from sky_ext.planner.plans import Choice, Plan
from sky_ext.state import book as books
from sky_ext.state.book import Book
from sky_ext.state.managed import Batch, JobStatus, Machine, MachinePhase, Outcome

MOST_FAILURES = 3  # machines in a row that could not be prepared
_MOST_DUDS = 16
_PAUSES = (2.0, 120.0)
_NEAR = 1.25


def ceiling(plan: Plan) -> float:
    """A task that allows on-demand machines can fall back to them, however cheap spot is."""
    steady = [each.hourly_cost for each in plan.choices if not each.offer.spot]
    return max(plan.ceiling, *(cost for cost in steady if cost <= min(steady) * _NEAR), 0.0)


def rent(machine: Machine, batch: Batch, host: Host) -> float:
    stage, log = batch.stages[machine.stage], None if batch.shares_machines else batch.first_job
    armed = limits.of_machine(stage, machine)
    try:
        placement, boot = host.rent(stage, armed, partial(_arrange, machine), log)
    except (errors.Cancelled, errors.StateError):
        return _PAUSES[0] / 10
    except (errors.UsageError, errors.InvalidRequest) as error:
        with books.writing() as book:
            give_up(book, machine, _outcome(JobStatus.FAILED_PRECHECKS, error), host.now())
    except (errors.NodeError, errors.ClusterError) as error:
        taken = isinstance(error, errors.NodeUnreachable) and host.look() in (Sight.OFF, Sight.GONE)
        host.remark(log, f"{machine.name} could not be prepared. {error.message}")
        with books.writing() as book:
            failed(book, machine, None if taken else _outcome(JobStatus.FAILED_SETUP, error), host)
    except errors.SkyExtError as error:
        _wait(machine, batch, host, error, log)
    else:
        phase = MachinePhase.SETTING_UP if batch.pool else MachinePhase.READY
        spent = host.usage().spent
        with books.writing() as book:
            book.change_machine(
                machine.name, placement=placement, boot=boot, armed=armed, spent=spent
            )
            book.change_machine(
                machine.name, phase=phase, seen=host.now(), trouble="", waiting=False, waited=0
            )
    return 0


def set_up(machine: Machine, batch: Batch, host: Host) -> float:
    answer = host.watch([SETUP_KEY], 1.0)
    host.lap()
    if not (seen := answer.jobs.get(SETUP_KEY)):
        try:
            host.set_up(batch.stages[0])
        except SecretsMissing as error:
            _wait(machine, batch, host, error, None)
        return 0
    host.copy_log(None, SETUP_KEY, seen)
    with books.writing() as book:
        book.change_machine(machine.name, seen=answer.asked, trouble="", waiting=False, waited=0)
        if seen.job.status == "SUCCEEDED":
            book.change_machine(machine.name, phase=MachinePhase.READY)
            book.change_batch(batch.id, failures=0)
        elif seen.job.ended:
            outcome = Outcome(JobStatus.FAILED_SETUP, 1, None, seen.job.reason)
            failed(book, machine, outcome if seen.job.cause == "exit" else None, host)
    return 0.2


def failed(book: Book, machine: Machine, outcome: Outcome | None, host: Host) -> None:
    """It may be the machine's fault, so others are tried. With None, it surely was."""
    book.change_machine(machine.name, draining=True, lost="it could not be prepared")
    if outcome:
        batch = book.batch(machine.batch)
        if book.change_batch(batch.id, failures=batch.failures + 1).failures >= MOST_FAILURES:
            give_up(book, machine, outcome, host.now())


def give_up(book: Book, machine: Machine, outcome: Outcome, now: float) -> None:
    """The jobs that wait for a machine fail, unless the machines that work can run them."""
    book.change_machine(machine.name, draining=True)
    batch = book.batch(machine.batch)
    if batch.pool:
        book.change_batch(batch.id, pool=replace(batch.pool, failure=outcome.reason))
    elif working := sum(each.takes_jobs for each in book.machines("live AND batch = ?", batch.id)):
        book.change_batch(batch.id, max_parallel=working, failures=0)
    else:
        changes.call_off(book, changes.unplaced(book, machine.crew), outcome, now)


def _wait(
    machine: Machine, batch: Batch, host: Host, error: errors.SkyExtError, log: int | None
) -> None:
    allowed, usage = batch.stages[machine.stage].recovery.max_wait, host.usage()
    waited = machine.waited + host.lap()
    lines = [" ".join(line.split()) for line in error.message.splitlines()]
    why = " ".join(lines[1:] or lines)
    trouble = f"waiting for capacity. {why}"
    if isinstance(error, SecretsMissing):
        trouble = f"waiting for a secret. {error.message} {error.hint}"
    if not machine.waiting:
        host.remark(log, trouble)
    pause = min(max(waited / 4, _PAUSES[0]), _PAUSES[1], max(0.0, allowed - waited))
    with books.writing() as book:
        book.change_machine(machine.name, waiting=True, waited=waited, trouble=trouble)
        book.change_machine(machine.name, next_try=host.now() + pause, spent=usage.spent)
        if machine.grant and usage.spent >= machine.grant:
            book.change_machine(machine.name, draining=True)
        elif usage.duds >= _MOST_DUDS or waited >= allowed:
            how = f"in max_wait ({allowed:g} s)" if waited >= allowed else f"of {usage.duds} rented"
            reason = f"no working machine was found {how}. {why.rstrip('.')}"
            give_up(
                book, machine, Outcome(JobStatus.FAILED_NO_RESOURCE, 1, None, reason), host.now()
            )


def _arrange(machine: Machine, plan: Plan) -> Plan:
    """Within the approved price, and with the place that was lost last, or first."""
    with books.writing() as book:
        batch = book.batch(machine.batch)
        stages, stage = list(batch.stages), batch.stages[machine.stage]
        if stage.ceiling is None and plan.choices:
            stages[machine.stage] = stage = replace(stage, ceiling=ceiling(plan))
            book.change_batch(batch.id, stages=tuple(stages))
    lost, returns = batch.last_lost, stage.recovery.strategy == "FAILOVER"

    def order(choice: Choice) -> tuple[bool, bool]:
        offer = choice.offer
        same = bool(lost and (offer.infra, offer.spot) == (lost.infra, lost.spot))
        same_host = bool(lost and offer.host and offer.host == lost.host)
        return same_host or offer.stock == "none", same != returns

    most = stage.ceiling or 0.0
    within = sorted((each for each in plan.choices if each.hourly_cost <= most + 1e-9), key=order)
    if plan.choices and not within:
        cheapest = min(each.hourly_cost for each in plan.choices)
        raise errors.LaunchFailed(
            f"The cheapest offer costs ${cheapest:.2f}/h, above the approved ${most:.2f}/h."
        )
    return replace(plan, choices=tuple(within), ceiling=most)


def _outcome(status: JobStatus, error: errors.SkyExtError) -> Outcome:
    return Outcome(status, 1, None, " ".join(str(error).split()).rstrip("."))

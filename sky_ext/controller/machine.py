"""The life of a machine: the one reconcile step for jobs' machines, pools' workers and replicas.

A step reads the records and takes the next action. It keeps nothing that it cannot lose, so the
controller may die at any line. What runs on the machine is its owner's business, and the step
reaches that through a `Workload`.

A recovery reads from top to bottom:

1. `Workload.tend` raises, because the head does not answer.
2. `_check_unreachable` asks the cloud. Only its verdict can make a machine lost.
3. `_ask_disk` starts a stopped machine whose disk may know how a job ended. The workload then
   collects what had ended, and learns what was cut off. Jobs with checkpoints go on there.
4. `release` deletes the machine through the gate that saves its files, or else stops and keeps it.
5. `Workload.released` hands back the jobs, which now surely run nowhere, and counts the loss.
6. The owner's group finds itself a machine short and adds one, for which `_rent` waits.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from functools import partial

from sky_ext import errors, waiting
from sky_ext.cluster.buckets import AtRisk
from sky_ext.cluster.cloud_state import Verdict
from sky_ext.controller.host import Host
from sky_ext.controller.loop import Work
from sky_ext.controller.snapshot import SecretsMissing
from sky_ext.controller.workload import MachineTerms, Stake, Workload, WorkState
from sky_ext.errors import Obstacle
from sky_ext.events import Notice, Report, ignore
from sky_ext.planner.plans import Plan
from sky_ext.state import database, locks, machines
from sky_ext.state.machines import (
    Cancel,
    Halt,
    HaltCause,
    KeepCause,
    Loss,
    LossCause,
    Machine,
    MachinePhase,
    OwnerGone,
    Wait,
)
from sky_ext.task.spec import Limits

_LOCK_SECONDS = 1800  # An interrupted rental deletes its own attempt first.
_LONGEST_SLEEP = 0.5  # A cancel must be seen during a long pause.
_RENT_PAUSES = (2.0, 60.0)
_PAUSES = (0.5, 15.0)
_QUEUE_PAUSES = (0.5, 5.0)  # The provisioner asks its site less often than this.
# A file may bring these, with no command.
_LONGEST_PAUSES = {"secret": 2.0, "credentials": 10.0, "settings": 5.0}
_CANCEL_SECONDS = 15.0  # A silent head is waited for this long once its work is cancelled.
_PREPARE_SECONDS = 60.0  # So is one that has had no work yet.
_QUEUE_SECONDS = 10.0  # A machine whose jobs are known to be cut off may queue at least this long.
_HANGING_SECONDS = 2.0
_RECENT_SECONDS = 120.0
_MOST_BAD_HOSTS = 16
_MOST_STARTS = 3
_COULD_NOT_ASK = ("network", "credentials", "settings")
_WAIVE = "Submit it again with --accept-unenforced-limits, or once the cloud grants that right"
_WAITS = {
    "capacity": "waiting for capacity",
    "credentials": "waiting for a key",
    "network": "waiting for the cloud to answer",
    "secret": "waiting for a secret",
    "settings": "waiting for its settings to be mended",
    "other": "trying again after an error",
}
_LOSSES = {
    Verdict.GONE: (LossCause.TAKEN, "{} no longer has it"),
    Verdict.PREEMPTED: (LossCause.TAKEN, "{} preempted it"),
    Verdict.STOPPED: (LossCause.STOPPED, "it was preempted or stopped on {}"),
    Verdict.STOPPING: (LossCause.STOPPED, "it was preempted or stopped on {}"),
    Verdict.BROKEN: (LossCause.STOPPED, "one of its nodes is gone from {}"),
    Verdict.HALTED: (LossCause.CRASHED, "it crashed or shut itself down on {}"),
}


Attend = Callable[[Machine, Host], Workload]


def machine_work(due: Iterable[Machine], attend: Attend) -> Work:
    """Return the controller's work for these machines, whose workloads `attend` makes."""
    pieces: Work = {}
    for machine in due:
        pieces[f"machine {machine.name}"] = partial(_reconcile, machine, attend)
        if machine.cancel_requested and not machine.cancel_done:  # Its step may be in a long call.
            pieces[f"cancel {machine.name}"] = partial(_obey_at_once, machine, attend)
    return pieces


def lock(name: str) -> AbstractContextManager[None]:
    """Return the lock of a machine's step, so that a deletion finds all that a rent has made."""
    return locks.exclusive(f"machine {name}", _LOCK_SECONDS)


def _reconcile(machine: Machine, attend: Attend) -> Generator[float, None, None]:
    with suppress(OwnerGone), closing(Host(machine)) as host:
        workload = attend(machine, host)
        while True:
            with lock(machine.name):
                pause = step(machine.name, host, workload)
            if pause is None:
                return
            yield pause


def _obey_at_once(machine: Machine, attend: Attend) -> Generator[float, None, None]:
    with suppress(OwnerGone), closing(Host(machine)) as host:
        obey_cancel(machine.name, attend(machine, host))
    yield 0


def step(name: str, host: Host, workload: Workload) -> float | None:
    """Take the machine's next action. Return the seconds until the next, or None if none is due."""
    if not (machine := machines.named(name)) or not machine.is_held:
        return None
    if machine.cancel_requested and not machine.cancel_done:
        obey_cancel(name, workload)
        return 0
    if machine.next_boot and machine.phase is MachinePhase.READY and not machine.cancel_requested:
        with machines.changing(name) as machine:
            machine.go_on()
    is_hurried = host.has_new_variables() and bool(machine.wait)
    pause = machine.paused_for(host.now())
    if machine.phase < MachinePhase.LEAVING and (machine.draining or pause):
        load = workload.load(machine)
        if machine.draining and (load.is_done or machine.phase < MachinePhase.READY):
            with machines.changing(name) as machine:
                machine.leave()
            return 0
        is_hurried = is_hurried or load.is_cancelled
    if pause and not is_hurried:
        return min(pause, _LONGEST_SLEEP)
    try:
        return _act(machine, host, workload)
    except errors.Cancelled:  # The records say why, and the next step reads that.
        return _LONGEST_SLEEP / 2


def _act(machine: Machine, host: Host, workload: Workload) -> float | None:
    if machine.phase is MachinePhase.RENTING:
        return _rent(machine, host, workload)
    if machine.phase is MachinePhase.LEAVING:
        return _leave(machine, host, workload)
    awaits_turn = machine.wait and machine.wait.cause == "queue"
    if awaits_turn and (pause := _wait_while_suspended(machine, host, workload)) is not None:
        return pause
    if machine.is_queued and (pause := _wait_in_queue(machine, host, workload)) is not None:
        return pause
    try:
        if machine.phase is MachinePhase.PREPARING:
            return _prepare(machine, host, workload)
        with _until_done(machine.name, workload):
            return workload.tend(machine)
    except SecretsMissing as error:
        host.hang_up()
        return _wait_for(error, machine, host, workload, _PAUSES)
    except errors.NodeError as error:
        return _check_unreachable(machines.find(machine.name), host, workload, error)


def _wait_in_queue(machine: Machine, host: Host, workload: Workload) -> float | None:
    """Wait with no connection while the machine is queued. Return None if it has work to stage."""
    try:
        reason = host.place_in_queue(workload.terms(machine).max_wait)
    except errors.QueueTimeout as error:
        if machine.stays:
            with database.transaction():
                workload.give_up(machine, Halt(HaltCause.NO_MACHINE, in_a_line(error)))
                with machines.changing(machine.name) as machine:
                    machine.drain()
        reason = error.message
    except (errors.CloudError, errors.PluginError, errors.UsageError) as error:
        host.hang_up()
        return _wait_for(error, machine, host, workload, _PAUSES)
    if not reason:
        with machines.changing(machine.name) as machine:
            machine.leave_queue()
        if ending := host.ending():
            workload.report(machine, Notice(f"{machine.name} is queued no more: {ending}"))
        return 0
    if workload.load(machine).can_stage:
        return None
    host.hang_up()
    if not (machine.wait and machine.wait.cause == "queue"):
        workload.report(machine, Notice(f"{machine.name} is {reason}"))
    return _wait(machine, host, Wait("queue", reason), _QUEUE_PAUSES, is_timed=False)


def _wait_while_suspended(machine: Machine, host: Host, workload: Workload) -> float | None:
    """Wait, without a deadline, while the site has frozen the machine. Return None if it has not.

    Its jobs are whole and will go on, so only the user may give them up.
    """
    if not (reason := host.suspension()):
        return None
    host.hang_up()
    if workload.load(machine).is_cancelled:  # It cannot hear that, and its files outlast a stop.
        with suppress(errors.CloudError, errors.PluginError, errors.UsageError):
            host.stop()
    if not (machine.wait and machine.wait.detail == reason):
        workload.report(machine, Notice(f"{machine.name} is held up: {reason}"))
    return _wait(machine, host, Wait("queue", reason), _QUEUE_PAUSES, is_timed=False)


def _until_done(name: str, workload: Workload) -> AbstractContextManager[None]:
    """Cut a call to a silent head short once the machine may leave, and no timeout need pass."""
    began = time.monotonic()

    def check() -> None:
        if time.monotonic() - began > _HANGING_SECONDS:
            machine = machines.find(name)
            if not machine.stays and workload.load(machine).is_done:
                raise errors.Cancelled("It has nothing left to do.")

    return waiting.interruptible(check)


def obey_cancel(name: str, workload: Workload) -> None:
    """End the owner of a machine that the user has ended, or it would rent another."""
    with database.transaction():
        machine = machines.named(name)
        if machine and machine.cancel_requested and not machine.cancel_done:
            with machines.changing(name) as machine:
                machine.obey_cancel()
            workload.cancel(machine)


def _rent(machine: Machine, host: Host, workload: Workload) -> float:
    """Try once to rent the machine, and else wait or give up."""
    terms, asked = workload.terms(machine), host.now()
    arrange, report = partial(_arrange, machine, host, workload), partial(workload.report, machine)
    try:
        task = workload.task(machine)
        placement, boot = host.rent(task, terms.accounts, terms.accept_unenforced, arrange, report)
    except (errors.Cancelled, errors.StateError, OwnerGone):
        raise
    except (errors.UsageError, errors.InvalidRequest) as error:
        needs_login = isinstance(error, errors.LoginNeeded) and _has_begun(machine)
        if needs_login or isinstance(error, errors.WrongSettings):
            return _refused(machine, terms, host, workload, error)
        _give_up(machine, workload, Halt(HaltCause.BAD_REQUEST, in_a_line(error)))
        return 0
    except errors.SkyExtError as error:
        if isinstance(error, errors.LaunchFailed) and error.needs_waiver:
            _give_up(machine, workload, Halt(HaltCause.LIMITS_REFUSED, f"{_why(error)} {_WAIVE}"))
            return 0
        return _refused(machine, terms, host, workload, error)
    usage = host.usage()
    with machines.changing(machine.name) as machine:
        machine.claimed(placement, boot, terms.limits, asked)
        machine.metered(usage.spent, usage.unproven)
    return 0


def _arrange(machine: Machine, host: Host, workload: Workload, plan: Plan) -> Plan:
    """Return the offers to try, unless an attempt that was slow to go has spent the grant."""
    if (grant := machines.find(machine.name).grant) and host.usage().spent >= grant:
        with machines.changing(machine.name) as machine:
            machine.drain()
        raise errors.Cancelled("Its part of max_cost is spent.")
    return workload.arrange(machine, plan)


def _has_begun(machine: Machine) -> bool:
    """Return whether its owner has had a machine, and so has work that giving up would lose."""
    return any(each.placement for each in machines.of(machine.owner, past_too=True))


def _refused(
    machine: Machine, terms: MachineTerms, host: Host, workload: Workload, error: errors.SkyExtError
) -> float:
    """Wait for another try at renting, unless the tries have used up their time or money."""
    usage = host.usage()
    with database.transaction():
        pause = _wait_for(error, machine, host, workload, _RENT_PAUSES, terms.max_wait)
        with machines.changing(machine.name) as machine:
            machine.metered(usage.spent, usage.unproven)
            if error.obstacle not in ("secret", "settings"):
                machine.refused(usage.bad_hosts)
            if machine.grant and usage.spent >= machine.grant:
                machine.drain()
        assert machine.wait
        bad_hosts, why = sum(each.bad_hosts for each in machines.of(machine.owner)), _why(error)
        if machine.wait.seconds >= terms.max_wait:
            reason = f"no working machine was found in max_wait ({terms.max_wait:g} s). {why}"
        elif machine.bad_hosts and bad_hosts >= _MOST_BAD_HOSTS:
            reason = f"no working machine was found of {bad_hosts} rented. {why}"
        else:
            return pause
        _give_up(machine, workload, Halt(HaltCause.NO_MACHINE, reason.rstrip(".")))
    return 0


def _give_up(machine: Machine, workload: Workload, halt: Halt) -> None:
    with database.transaction():
        if (machine := machines.find(machine.name)).stays:
            workload.give_up(machine, halt)
            with machines.changing(machine.name) as machine:
                machine.leave()


def _prepare(machine: Machine, host: Host, workload: Workload) -> float:
    # Each try keeps the machine awake, so none is made while its success could not be stored.
    with machines.changing(machine.name) as machine:
        machine.postpone(host.now(), 0)
    try:
        workload.prepare(machine)
    except (errors.NodeUnreachable, errors.Cancelled, errors.StateError, SecretsMissing, OwnerGone):
        raise
    except (errors.UsageError, errors.InvalidRequest) as error:
        _give_up(machine, workload, Halt(HaltCause.BAD_REQUEST, in_a_line(error)))
    except errors.SkyExtError as error:  # It may be the machine's fault, so others are tried.
        workload.report(machine, Notice(f"{machine.name} could not be prepared. {error.message}"))
        _lose(machine, workload, Loss(LossCause.UNPREPARED, in_a_line(error)))
    return 0


def _check_unreachable(
    machine: Machine, host: Host, workload: Workload, error: errors.NodeError
) -> float:
    """Ask the cloud about a head that does not answer, and act on its verdict."""
    load, name = workload.load(machine), machine.name
    cloud = machine.placement.offer.cloud if machine.placement else "its cloud"
    try:
        verdict = host.look(fresh=not machine.wait)
    except (errors.CloudError, errors.PluginError, errors.UsageError) as problem:
        cause: Obstacle = "credentials" if problem.obstacle == "credentials" else "network"
        detail = f"waiting for {name} or {cloud} to answer. {_why(problem)}"
        return _wait(machine, host, Wait(cause, detail), _PAUSES)
    if not verdict.may_run or (verdict is Verdict.BROKEN and load.stake is Stake.NOTHING):
        why = host.ending() or host.why_lost() or _LOSSES[verdict][1].format(cloud)
        loss = Loss(_LOSSES[verdict][0], why)
        if verdict is Verdict.GONE or load.stake is Stake.NOTHING:
            return _lose(machine, workload, loss)
        return _ask_disk(machine, host, workload, loss, load)
    if verdict is Verdict.PENDING and (held := _wait_while_suspended(machine, host, workload)):
        return held
    detail = f"waiting for {name} to answer; {cloud} says that it runs. {error.message}"
    pause = _wait(machine, host, Wait("answer", detail), _PAUSES, load.patience is not None)
    wait = machines.find(name).wait
    patience = _CANCEL_SECONDS if load.is_cancelled else load.patience
    if machine.phase is MachinePhase.PREPARING:
        patience = _PREPARE_SECONDS
    if patience is None or not wait or wait.seconds < patience:
        return pause
    # The user who types `down` gives up the log of a job that was running a moment ago.
    is_disposable = machine.cancel_requested is Cancel.DOWN and not load.has_results
    is_recent = (
        load.stake is Stake.RUNNING_JOBS and 0 <= host.now() - machine.seen < _RECENT_SECONDS
    )
    if load.stake < Stake.RUNNING_JOBS or (is_disposable and is_recent):
        return _lose(machine, workload, Loss(LossCause.SILENT, f"it was silent for {patience:g} s"))
    return _keep_unasked(machine, Loss(LossCause.SILENT, "it does not answer"))


def _ask_disk(
    machine: Machine, host: Host, workload: Workload, loss: Loss, load: WorkState
) -> float:
    """Start a stopped machine to learn how its jobs ended, so that none is run again on a guess.

    If it will not start, it is waited for. When its jobs are known to have been cut off, that
    lasts only as long as their unsaved checkpoints are worth.
    """
    terms, name = workload.terms(machine), machine.name
    was_watched = load.stake is Stake.RUNNING_JOBS and host.is_watched()
    was_watched = was_watched and not _is_at_limit(machine, host) and not machine.starts
    was_cut_off = was_watched or machine.was_watched or load.stake is Stake.CHECKPOINTS
    is_for_work = was_cut_off and load.unsaved_seconds
    purpose = "for its newer checkpoints" if is_for_work else "to learn how the job ended"
    if machine.starts >= _MOST_STARTS:
        return _keep_unasked(machine, loss)
    if not (machine.loss or host.ending()):
        workload.report(machine, Notice(f"{name} has stopped; starting it {purpose}"))
    with machines.changing(name) as machine:
        machine.interrupt(loss)
        if was_watched and load.unsaved_seconds:
            machine.went_off_while_watched()
    patience = max(load.unsaved_seconds, _QUEUE_SECONDS) if was_cut_off else terms.max_wait

    def is_worth(waited: float) -> bool:
        return waited < patience and not workload.load(machines.find(name)).is_cancelled

    try:
        host.restart(terms.held, terms.idle_limits, is_worth)
    except (errors.Cancelled, errors.StateError):
        raise
    except errors.SkyExtError as error:
        has_started = isinstance(error, errors.NodeUnreachable | errors.NoLogin)
        has_waited = (machine.wait.seconds if machine.wait else 0) >= load.unsaved_seconds
        if was_cut_off and has_waited and not has_started and error.obstacle not in _COULD_NOT_ASK:
            return _lose(machine, workload, loss)
        cause = error.obstacle if error.obstacle in _COULD_NOT_ASK else "start"
        detail = f"waiting for {name} to start, {purpose}. {error.message}"
        most = load.unsaved_seconds if is_for_work else math.inf
        pause = _wait(machine, host, Wait(cause, detail), _RENT_PAUSES, most=most)
        wait = machines.find(name).wait
        is_over = load.is_cancelled or bool(wait and wait.seconds >= terms.max_wait)
        return _keep_unasked(machine, loss) if is_over and cause == "start" else pause
    with machines.changing(name) as machine:
        machine.started_to_ask()
    return 0


def _is_at_limit(machine: Machine, host: Host) -> bool:
    """Return whether it may have stopped itself at a hard limit, which ends its jobs for good."""
    armed, usage = machine.armed or Limits(), host.usage()
    pairs = ((usage.spent + usage.unproven, armed.max_cost), (usage.ran, armed.max_duration))
    return any(limit is not None and used >= limit for used, limit in pairs)


def _lose(machine: Machine, workload: Workload, loss: Loss) -> float:
    with database.transaction():
        workload.lost(machines.find(machine.name), loss)
        with machines.changing(machine.name) as machine:
            machine.lose(loss)
    return 0


def _keep_unasked(machine: Machine, loss: Loss) -> float:
    with machines.changing(machine.name) as machine:
        machine.keep_disk(KeepCause.UNASKED, "it may hold a finished job's files")
        machine.lose(loss)
    return 0


def _leave(machine: Machine, host: Host, workload: Workload) -> float:
    """Release the machine or, while that cannot be done, wait."""
    report = partial(workload.report, machine)
    try:
        told = ignore if machine.wait and not machine.is_given_up else report
        release(machine.name, host, workload, told, purge=machine.is_given_up)
    except (errors.Cancelled, errors.StateError, OwnerGone):
        raise
    except AtRisk as error:
        if (machine := machines.find(machine.name)).is_held:
            if not machine.wait:
                report(Notice(f"{machine.name} is not deleted yet. {error.message}"))
            goes_on = "bills" if machine.placement and machine.placement.rate else "runs"
            detail = f"it cannot be stopped, and {goes_on} until its files are saved"
            return _wait(machine, host, Wait("save", detail), _PAUSES)
    except errors.SkyExtError as error:
        if not machine.wait:
            report(Notice(f"{machine.name} is not deleted yet. {error.message}"))
        detail = f"waiting for the cloud to confirm the end of {machine.name}. {_why(error)}"
        return _wait(machine, host, Wait(error.obstacle, detail), _PAUSES)
    return 0


def release(
    name: str,
    host: Host,
    workload: Workload,
    report: Report,
    force: bool = False,
    purge: bool = False,
) -> None:
    """Delete a machine that is leaving, or stop it if its disk is to be kept, and tell its owner.

    Raises `AtRisk` if it has files that could not be saved. It is then kept or, if it cannot be
    stopped, it stays in our hands, so that it is deleted as soon as they are.
    """
    machine = machines.find(name)
    load = workload.load(machine)
    if machine.owner.runs_jobs and machine.placement and not host.is_watched():
        with suppress(errors.CloudError, errors.PluginError, errors.UsageError):
            host.look(fresh=True)  # It may have gone off unseen, and its bill ended then.
    if machine.keep and not (machine.is_unsaved or force or purge):
        # A cancel must end the bill, even of a machine that cannot stop.
        if host.stop() or not (load.is_cancelled and machine.keep.cause is KeepCause.UNASKED):
            return _finish(name, host, workload, MachinePhase.KEPT)
        force = True
    # What a lost job wrote since its last save is worth no disk, since the job runs again.
    saves_buckets = machine.must_save or not (machine.loss and machine.owner.runs_jobs)
    try:
        host.delete(
            saves_buckets, force or machine.cancel_requested is Cancel.FORCED_DOWN, purge, report
        )
    except AtRisk as error:
        with machines.changing(name) as machine:
            machine.keep_disk(error.keep.cause, error.keep.detail)
        if (error.may_stop and host.stop()) or not load.is_empty:
            _finish(name, host, workload, MachinePhase.KEPT)
        raise
    return _finish(name, host, workload, MachinePhase.GONE)


def _finish(name: str, host: Host, workload: Workload, phase: MachinePhase) -> None:
    usage = host.usage()
    with database.transaction():
        obey_cancel(name, workload)  # Otherwise a `down` could be taken for a loss.
        with machines.changing(name) as machine:
            machine.metered(usage.spent, usage.unproven)
            machine.release(phase)
        workload.released(machine)


def _wait_for(
    error: errors.SkyExtError,
    machine: Machine,
    host: Host,
    workload: Workload,
    pauses: tuple[float, float],
    most: float = math.inf,
) -> float:
    """Wait for what the error says is in the way."""
    wait = Wait(error.obstacle, f"{_WAITS[error.obstacle]}. {_why(error)}")
    if not machine.wait or machine.wait.cause != wait.cause:
        workload.report(machine, Notice(wait.detail))
    longest = _LONGEST_PAUSES.get(error.obstacle, pauses[1])
    return _wait(machine, host, wait, (pauses[0], longest), most=most)


def _wait(
    machine: Machine,
    host: Host,
    wait: Wait,
    pauses: tuple[float, float],
    is_timed: bool = True,
    most: float = math.inf,
) -> float:
    """Record what the machine waits for, and return the seconds until the step looks again.

    Time counts only between two tries at which the cloud could be asked.
    """
    lap = host.lap()
    with machines.changing(machine.name) as machine:
        seconds, tries = 0.0, 1
        if (old := machine.wait) and is_timed:
            could_ask = old.cause not in _COULD_NOT_ASK and wait.cause not in _COULD_NOT_ASK
            seconds = old.seconds + lap if could_ask else old.seconds
        if old and old.cause == wait.cause:
            tries = old.tries + 1
        pause = min(waiting.backoff(tries, *pauses), max(most - seconds, pauses[0]))
        machine.hold_up(replace(wait, seconds=seconds, tries=tries), host.now(), pause)
    return min(pause, _LONGEST_SLEEP)


def _why(error: errors.SkyExtError) -> str:
    """Return an error's cause in one line, with its advice if only the user can remove it."""
    reasons = error.reasons if isinstance(error, errors.LaunchFailed) else ()
    why = " ".join(" ".join(reasons or [error.message]).split())
    return f"{why} {error.hint}".strip() if error.obstacle in ("secret", "credentials") else why


def in_a_line(error: errors.SkyExtError) -> str:
    return " ".join(str(error).split()).rstrip(".")

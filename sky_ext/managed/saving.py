"""The controller's work for a job that has checkpoints, beside the step of its machine.

It restores the last save while `setup` runs, and then fetches each new one. Until it has the last,
the job's attempt `may_save`, which keeps the job from being concluded and the machine from leaving.
If that machine has been started again after a preemption, its jobs then go on there.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from sky_ext import errors, home, waiting
from sky_ext.agent.checkpoints import saves
from sky_ext.agent.wire import Refusal
from sky_ext.cluster.cloud_state import Verdict
from sky_ext.cluster.fleet import Fleet
from sky_ext.controller import group, snapshot
from sky_ext.controller.host import Host, machine_config
from sky_ext.controller.loop import Work
from sky_ext.controller.machine import in_a_line
from sky_ext.managed import allocation, checkpoints, outcomes, workload
from sky_ext.managed.checkpoint_store import FOLDER, NoRoom, Store
from sky_ext.managed.checkpoint_transfer import Transfer
from sky_ext.managed.head import Head
from sky_ext.state import database, machines, managed
from sky_ext.state.machines import KeepCause, Machine, MachinePhase, OwnerGone
from sky_ext.state.managed import JobRecord, JobStatus
from sky_ext.state.records import Phase

log = logging.getLogger(__name__)
_GAP = 0.2
_PAUSES = (1.0, 30.0)
_MOST_ERRORS, _MOST_CUTS = 5, 20  # These count refusals, and connections that broke.
_LAST_SAVE_SECONDS = (
    900  # An ended job's machine is stopped and kept rather than billed for longer.
)
_OTHERS_SECONDS = 60  # The jobs that had ended on a restarted machine are waited for this long.
_NEARLY_SPENT = 0.9


def work(held: Sequence[Machine]) -> Work:
    """Return a piece of work for each job that has checkpoints on one of these machines."""
    ready = {each.name: each for each in held if each.phase is MachinePhase.READY}
    return {
        f"checkpoints {job.attempt.key}": partial(_attend, job, ready[job.attempt.machine])
        for job in (managed.saving() if ready else ())
        if job.attempt and job.attempt.machine in ready
    }


def _attend(job: JobRecord, machine: Machine) -> Generator[float, None, None]:
    home.folder(FOLDER)  # `status` looks for saves, also in buckets, once this exists.
    with suppress(OwnerGone), closing(Host(machine)) as host:
        saving = _Saving(job, machine, host)
        while (pause := saving.step()) is not None:
            yield pause
    checkpoints.prune()


class _Saving:
    """The checkpoints of one attempt."""

    def __init__(self, job: JobRecord, machine: Machine, host: Host) -> None:
        assert job.attempt
        self._id, self._key, self._name, self._host = job.id, job.attempt.key, machine.name, host
        self._series = checkpoints.series(job)
        self._submission = managed.submission(job.submission)
        self._held = self._submission.stages[job.stage].held
        self._has_bucket = bool(self._held.task.checkpoints and self._held.task.checkpoints.to)
        self._news: dict[str, Any] = {}
        self._errors, self._failed_at = 0, 0.0
        self._over_since: float | None = None  # The job has been known to be over since then.
        self._has_tried_workers = False

    def step(self) -> float | None:
        """Take the next action. Return the seconds until the next, or None if none is left."""
        if not (job := self._current()):
            return None
        assert job.attempt
        outcome, machine = job.attempt.outcome, machines.find(self._name)
        if outcome and outcome.status is JobStatus.SUCCEEDED:
            self._finish(None)
            return None
        if machine.is_queued:  # A connection would hold up its start.
            return 2 * _GAP
        if machine.wait:  # Its own step is finding out what has become of it.
            if machine.wait.cause == "answer":  # A shutdown ends sshd first, and the job writes on.
                self._change(has_newer=True)
            self._host.hang_up()
            return 2 * _GAP
        is_over = bool(outcome or job.attempt.loss)
        if is_over:
            self._over_since = self._over_since or time.monotonic()
        while_wanted = waiting.interruptible(waiting.at_most_every(1, self._check_wanted))
        try:
            with while_wanted, self._host.nodes() as nodes:
                pause = self._end(nodes, job, machine) if is_over else self._follow(nodes)
        except errors.StateError:
            raise
        except (errors.SkyExtError, Refusal, OSError) as error:
            self._host.hang_up()
            return 0 if is_over and self._start_workers(machine) else self._failed(error, is_over)
        self._errors = 0
        return pause

    def _follow(self, nodes: Fleet) -> float:
        """Restore the checkpoints of a running job, or fetch a new save, as its head asks."""
        said = nodes.head.call("checkpoint_news", series=self._series, since=self._news, seconds=1)
        self._news = said["news"]
        if self._news.get("key") != self._key:
            return _GAP
        if self._news.get("is_restoring") and not self._has_bucket:
            if not Transfer(nodes, self._series, self._news["nodes"]).restore():
                self._change(taken=None, advanced=None)
        else:
            self._take(nodes, said)
        return 0

    def _end(self, nodes: Fleet, job: JobRecord, machine: Machine) -> float | None:
        """Fetch the last save of a job that is over, and let its machine go."""
        has_restarted = nodes.head.boot != machine.boot
        may_lack_keys = has_restarted or self._has_tried_workers
        if self._has_bucket and may_lack_keys and not self._news.get("has_keys"):
            task = snapshot.restore(self._held)
            checkpoints.give_keys(nodes, self._submission, job, task, machine_config())
            self._news = {"has_keys": True}
        if (said := nodes.head.call("salvage_checkpoint", key=self._key)) is None:
            self._check_wanted()
            return _GAP
        self._take(nodes, said)
        can_go_on = has_restarted and nodes.rental.phase is Phase.UP
        if can_go_on and not all(map(_is_cut_off, managed.jobs_on(self._name))):
            assert self._over_since
            if time.monotonic() - self._over_since < _OTHERS_SECONDS:
                return _GAP
        self._finish(nodes.head.boot if can_go_on else None)
        return None

    def _start_workers(self, machine: Machine) -> bool:
        """Start the stopped workers of a running head once, for their parts of the last save."""
        if self._has_tried_workers or not machine.placement:
            return False
        with suppress(errors.CloudError, errors.ClusterError, errors.NodeError, errors.UsageError):
            if machine.placement.request.num_nodes == 1 or self._host.look() is not Verdict.BROKEN:
                return False
            self._has_tried_workers, self._news = True, {}
            self._change(has_newer=True)
            worth = checkpoints.worth_waiting([managed.job(self._id)], machine)

            def is_worth(waited: float) -> bool:
                return waited < worth and bool((job := self._current()) and not job.called_off)

            stage = self._submission.stages[managed.job(self._id).stage]
            self._host.restart(self._held, allocation.idle_limits(stage), is_worth)
            return True
        return False

    def _take(self, nodes: Fleet, said: dict[str, Any]) -> None:
        """Fetch the save that waits, if it is ours to keep, and record the head's news."""
        news, skew = said["news"], time.time() - said["now"]
        stored, is_waiting = news.get("stored"), bool(news.get("waiting"))
        self._change(has_newer=is_waiting or bool(news.get("has_changed")))
        if not self._has_bucket:
            stored = None
            if is_waiting and (stored := Transfer(nodes, self._series, news["nodes"]).fetch()):
                stored["size"] = Store(self._series).size()
                self._change(has_newer=bool(news.get("has_changed")))
        self._change(trouble=str(news.get("trouble") or "")[:500])
        if stored and saves.is_unfinished(stored):
            self._change(last=stored["id"], size=stored["size"])
        elif stored and stored["id"] != managed.job(self._id).saves.last:
            taken, advanced = (stored[key] and stored[key] + skew for key in ("taken", "advanced"))
            self._change(last=stored["id"], taken=taken, advanced=advanced, size=stored["size"])

    def _failed(self, error: Exception, is_over: bool) -> float | None:
        """Try again or, when the head answers and it still cannot be done, give up."""
        if not (job := self._current()):
            return None
        why = in_a_line(error) if isinstance(error, errors.SkyExtError) else str(error)
        log.info("The checkpoints of job %d: %s", self._id, why)
        is_cut = isinstance(error, errors.NodeUnreachable)
        if not is_cut or machines.find(self._name).seen > self._failed_at:
            self._errors, self._failed_at = self._errors + 1, time.time()
        if not is_cut or self._errors > _MOST_ERRORS:
            self._change(trouble=why)
        is_hopeless = self._errors >= (_MOST_CUTS if is_cut else _MOST_ERRORS)
        if is_over and (is_hopeless or isinstance(error, NoRoom | errors.Cancelled)):
            self._give_up_last_save(job, why, isinstance(error, NoRoom))
            return None
        if is_hopeless and self._news.get("is_restoring"):
            with suppress(errors.NodeError), self._host.nodes() as nodes:
                Transfer(nodes, self._series, []).give_up_restore(why)
        return min(waiting.backoff(self._errors, *_PAUSES), 3 if is_over else _PAUSES[1])

    def _give_up_last_save(self, job: JobRecord, why: str, is_ours: bool) -> None:
        """Keep the disk that has it, unless it is incomplete there since a node was lost."""
        assert job.attempt
        with machines.changing(self._name) as machine:
            is_whole = not machine.placement or machine.placement.request.num_nodes == 1
            if job.saves.has_newer and (is_ours or is_whole or job.attempt.outcome):
                detail = (
                    f"it has the newest checkpoints of job {job.id}, which are not saved ({why})"
                )
                machine.keep_disk(KeepCause.UNSAVED_CHECKPOINT, detail)
            self._finish(None)

    def _finish(self, boot: str | None) -> None:
        """Record that no more saves will come. With a `boot`, the machine runs again."""
        with database.transaction():
            if not (job := self._current()):
                return
            job = replace(job, saves=replace(job.saves, has_newer=False, trouble=""))
            assert job.attempt
            managed.put_job(replace(job, attempt=replace(job.attempt, may_save=False)))
            if boot:
                _go_on(machines.find(self._name), boot, self._host)

    def _check_wanted(self) -> None:
        """End a transfer that nobody needs, or that keeps an ended job's machine for too long."""
        if not (job := self._current()):
            raise errors.Cancelled("Its machine has left.")
        if job.called_off or (job.attempt and job.attempt.outcome):
            self._over_since = self._over_since or time.monotonic()
            if time.monotonic() - self._over_since > _LAST_SAVE_SECONDS:
                raise errors.Cancelled(f"That took over {_LAST_SAVE_SECONDS // 60} minutes.")

    def _current(self) -> JobRecord | None:
        """Return the job, unless this attempt has no more saves to give."""
        job = managed.job(self._id)
        is_ours = job.attempt and job.attempt.key == self._key and job.attempt.may_save
        return job if is_ours and machines.find(self._name).phase is MachinePhase.READY else None

    def _change(self, **facts: Any) -> None:
        if replace(old := managed.job(self._id).saves, **facts) != old:
            with database.transaction():
                if checkpoints.series(job := managed.job(self._id)) == self._series:
                    managed.put_job(replace(job, saves=replace(job.saves, **facts)))


def _is_cut_off(job: JobRecord) -> bool:
    return bool(job.attempt and job.attempt.loss)


def _go_on(machine: Machine, boot: str, host: Host) -> None:
    """Have a preempted machine that runs again take its jobs anew, which spares their setup."""
    held, loss = managed.jobs_on(machine.name), machine.loss
    if not (loss and group.is_taken_away(loss) and all(map(_may_run_again, held))):
        return
    is_spent = machine.grant and machine.spent > machine.grant * _NEARLY_SPENT
    # Only a pool's own setup knows what a restart has wiped of it.
    if is_spent or machine.keep or machine.cancel_requested or machine.owner.kind == "pool":
        return
    workload.count_loss(machine, loss, held)
    if managed.owner_of(machine).halt:
        return
    head = Head(machine, host)
    for job in held:
        assert job.attempt
        head.remark(job.id, f"{machine.name} was lost: {loss.detail}. It has been started again")
        if lost_work := checkpoints.lost_work(job, machine):
            head.remark(job.id, lost_work)
        following = replace(job.saves, follows=job.attempt.key)
        outcomes.recover(replace(job, saves=following), machine, loss, host.now())
    with machines.changing(machine.name) as machine:
        machine.may_go_on(boot)


def _may_run_again(job: JobRecord) -> bool:
    """Return whether a job that was cut off can start anew on the disk that it has written to."""
    submission = managed.submission(job.submission)
    if not (job.attempt and job.attempt.loss) or job.attempt.may_save or job.called_off:
        return False
    # With no save to put back, the job would find half of its first checkpoint.
    is_clean = submission.shares_machines or bool(job.saves.taken)
    return is_clean and not outcomes.runs_once(submission, job)

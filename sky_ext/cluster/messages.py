"""Puts a cluster's state into words for people, and says what a command asks of it in vain."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from sky_ext.errors import SkyExtError
from sky_ext.events import Notice, Report
from sky_ext.state import controller
from sky_ext.state.locks import CapacityWait
from sky_ext.state.records import BY_USER, Cause, Phase, Rental, Status
from sky_ext.task import usage
from sky_ext.task.spec import NOTIFY_SECRET, Limits
from sky_ext.task.task import Task

if TYPE_CHECKING:
    from sky_ext.cluster.fleet import Fleet

_PHASES = {Phase.STARTING: "starting", Phase.STOPPING: "its stop is not confirmed"}
_CAUSES = {
    Cause.BUDGET: "budget spent",
    Cause.DURATION: "duration limit reached",
    Cause.UNCLAIMED: "no launcher claimed it in time",
}


def reason(rental: Rental) -> str:
    """Say why the rental is in its phase, or return "" if that needs no explanation."""
    if rental.is_race_loser and rental.phase is Phase.DELETING:
        out = f"the race's entrant on {rental.offer.infra} is out"
        return f"{out}, and is being deleted{f'. So far: {rental.note}' if rental.note else ''}"
    if rental.is_race_loser:
        return f"racing on {rental.offer.infra}{f', {of_queue(rental)}' if rental.queued else ''}"
    if rental.queued and rental.status is Status.INIT:
        return of_queue(rental)
    stop = rental.stop
    if rental.note or rental.phase is not Phase.STOPPED or not stop or stop == BY_USER:
        return rental.note or _PHASES.get(rental.phase, "")
    if not stop.causes:
        return "stopped outside sky-ext" if rental.claimed else "stopped before setup"
    if not stop.certain:
        return f"probably stopped itself: {' or '.join(cause.value for cause in stop.causes)}"
    unsaved = ", and a bucket may not be saved" if rental.writes_back and not rental.saved else ""
    return f"stopped itself: {_CAUSES.get(stop.causes[0], stop.causes[0].value)}{unsaved}"


def of_queue(rental: Rental) -> str:
    """Say why the rental's nodes are queued, in the queue's own words."""
    reason = rental.queued.reason.rstrip(".") if rental.queued else ""
    return reason if reason.lower().startswith("queued") else f"queued: {reason}"


def full_reason(rental: Rental) -> str:
    """Add to `reason` why a stopped cluster was not deleted, which takes a look at its jobs."""
    kept = controller.reason_to_keep(rental) if rental.phase is Phase.STOPPED else ""
    return "; ".join(filter(None, (reason(rental), kept and f"kept since {kept}")))


def unenforced(rental: Rental) -> str:
    """Say what --accept-unenforced-limits has left of the limits, or return "" if all hold."""
    if not rental.limits_waived or rental.is_free or rental.ended or rental.limits.down:
        return ""
    if rental.limits.any:
        return "its limits only stop it, since it cannot delete itself"
    return "its limits are not enforced, since it cannot end its own bill"


def risk(rental: Rental) -> str:
    """Say what a rental "may" do whose end is not confirmed."""
    return "hold GPUs" if rental.is_free else "be billing"


def of_wait(wait: CapacityWait) -> str:
    """Say what a launch waits for, and when it tries next."""
    left = wait.next_try - time.time()
    when = f"next try in {left:.0f} s" if left >= 1 else "trying now"
    return f"waiting for capacity, {when}. {wait.why}".rstrip(". ")


def of_error(error: BaseException) -> str:
    """Return an error's message as a clause."""
    if isinstance(error, SkyExtError):
        return error.message.rstrip(".")
    return repr(error) if isinstance(error, Exception) else "interrupted"


def node_troubles(nodes: Fleet) -> list[str]:
    """Return a clause, with the way out, for each full disk, unsaved mount or lost webhook."""
    name, found = nodes.rental.name, []
    secrets = "".join(f" --secret {secret}" for secret in nodes.rental.secrets_needed)
    for agent in nodes.agents:
        found += [
            f"the disk at {path} on {agent.label} is full; `sky-ext download` and "
            f"`sky-ext exec {name} 'rm …'` still work"
            for path in agent.full_disks
        ]
        found += [
            f"on {agent.label}, {mount.problem}"
            if mount.problem
            else f"{mount.path} on {agent.label} is not being saved to {mount.url}, since the "
            f"node has restarted; `sky-ext start {name}{secrets}` resumes that"
            for mount in agent.unsaving
        ]
        if agent.lost_webhook:
            found.append(
                "the head has restarted, which lost the `notify` address; a task with `notify` "
                f"gives it again, as does `sky-ext start {name} --secret {NOTIFY_SECRET}=URL`"
            )
    return found


def mention_unused_keys(task: Task, use: usage.Use, rental: Rental, report: Report) -> None:
    """Report the task's keys that an existing cluster neither has already nor applies."""
    for notice in usage.review(_lacking(task, rental), use):
        report(Notice(notice))


def mention_unused_secrets(given: Mapping[str, str], setup: Task, report: Report) -> None:
    """Report the variables that `start` was given, and that the setup it repeats does not get."""
    used = {**setup.envs, **setup.secrets}
    unused = [name for name in given if name != NOTIFY_SECRET and used.get(name) != given[name]]
    if unused:
        text = (
            f"Ignored here: {', '.join(unused)}. `start` takes only the secrets of the setup that "
            "it repeats. `sky-ext launch` changes a cluster's variables."
        )
        report(Notice(text, warning=True))


def _lacking(task: Task, rental: Rental) -> Task:
    """Return the task without the parts that the cluster was launched with."""
    had = rental.preparation.task if rental.preparation else Task()
    candidates = tuple(
        replace(
            each,
            ports=tuple(set(each.ports) - set(rental.request.ports)),
            labels=dict(each.labels.items() - rental.labels.items()),
        )
        for each in task.candidates
    )
    settings = task.cloud_settings.get(rental.offer.cloud, {})
    same_settings = all(rental.cloud_settings.get(key) == settings[key] for key in settings)
    return replace(
        task,
        setup=None if task.setup == had.setup else task.setup,
        file_mounts={k: v for k, v in task.file_mounts.items() if k not in had.file_mounts},
        buckets=tuple(e for e in task.buckets if replace(e, uploads=()) not in had.buckets),
        candidates=candidates,
        cloud_settings={} if same_settings else task.cloud_settings,
        limits=Limits() if task.limits.over(rental.limits) == rental.limits else task.limits,
    )

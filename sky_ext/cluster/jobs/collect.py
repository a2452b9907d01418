"""Brings home what must outlive the machine: jobs' logs, outcomes and results."""

from __future__ import annotations

import json
import posixpath
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path

from sky_ext import errors, home, waiting
from sky_ext.agent.wire import LOST_CODE
from sky_ext.cluster.jobs import logcopy
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.events import Event, Notice, Report, Step
from sky_ext.remote import downloads
from sky_ext.remote.connection import Agent
from sky_ext.state import jobs, locks
from sky_ext.state.jobs import Awaited, Job
from sky_ext.state.records import Phase, Rental

BRIEF_SECONDS = 10
_BRIEF_BYTES = 2 << 20
_SUBMIT_SECONDS = 600  # a job that the head has not heard of by then was never sent
_FETCH_SECONDS = 3600


def awaited(nodes: Fleet, report: Report, only: int | None = None) -> bool:
    """One round over the awaited jobs, or the one with this id. Returns whether any is left."""
    name = nodes.rental.name_on_cloud
    if not (waited := [each for each in jobs.awaited(name) if each.key]):
        return False
    answers = nodes.head.call("by_keys", keys=[each.key for each in waited])
    seen = {key: Job.from_json(answer) for key, answer in answers.items()}
    jobs.save(name, list(seen.values()))
    left, failure = len(waited), None
    for each in waited:
        job = seen.get(each.key)
        if not job and time.time() - each.since > _SUBMIT_SECONDS:
            jobs.collected(each)
        if not job or only not in (None, job.id) or not (job.started or job.ended):
            continue
        copy_log(
            nodes.head, job.id, logcopy.path(nodes.rental, job.id), answers[each.key]["log_size"]
        )
        try:
            if job.ended:
                _finish(nodes, each, job, report)
                left -= 1
        except errors.NodeUnreachable:
            raise
        except errors.SkyExtError as error:  # the other jobs' results may still fit
            failure = error
    if failure:
        raise failure
    return left > 0


def before_the_end(rental: Rental, keeps_disk: bool, report: Report) -> None:
    """For `stop` and `down`. Gives up after a few seconds, whatever the node does."""
    if rental.phase in (Phase.UP, Phase.DEGRADED) and rental.meter.running and rental.nodes:
        report(Step(f"Saving the logs of {rental.name}"))
        with Fleet(rental) as nodes:
            arguments = (_save_all, nodes, keeps_disk, report)
            saver = threading.Thread(target=copy_context().run, args=arguments, daemon=True)
            saver.start()
            saver.join(BRIEF_SECONDS)
    if paths := unfetched(rental):
        fate = f"`sky-ext start {rental.name}` fetches them" if keeps_disk else "they are lost"
        report(Notice(f"The results {', '.join(paths)} were not fetched; {fate}.", warning=True))


def unfetched(rental: Rental) -> list[str]:
    return sorted({path for each in jobs.awaited(rental.name_on_cloud) for path in each.results})


def recall(rental: Rental, job: Job, report: Report) -> None:
    """Say again how the job's results were fetched."""
    with suppress(OSError, ValueError):
        said = json.loads(logcopy.remarks_path(rental, job.id).read_text("utf-8"))
        for text, warning in said["remarks"]:
            report(Notice(text, warning))


def _save_all(nodes: Fleet, keeps_disk: bool, report: Report) -> None:
    """Outcomes first, then the ends of the newest logs, and results with the time that is left."""
    deadline, name = time.monotonic() + BRIEF_SECONDS, nodes.rental.name_on_cloud

    def check() -> None:
        if time.monotonic() > deadline:
            raise errors.Cancelled("Out of time.")

    with suppress(errors.SkyExtError, OSError, KeyError), waiting.interruptible(check):
        if nodes.connect([0]):
            return
        waited = {each.key: each for each in jobs.awaited(name)}
        listed = [Job.from_json(job) for job in nodes.head.call("queue")]
        jobs.save(name, [job if job.ended else _cut_short(job) for job in listed])
        answers = nodes.head.call("by_keys", keys=list(filter(None, waited)))
        ours = {answer["id"]: waited[key] for key, answer in answers.items()}
        for job in reversed(listed):
            if job.started and (job.id in ours or "" in waited):
                copy_log(nodes.head, job.id, logcopy.path(nodes.rental, job.id), most=_BRIEF_BYTES)
        if keeps_disk and any(each.results for each in ours.values()):
            nodes.head.call("keep_results")
        for job in (job for job in listed if job.id in ours):
            if job.ended or not keeps_disk:  # else it may write more, and `start` fetches all
                _finish(nodes, ours[job.id], job, report)


def _cut_short(job: Job) -> Job:
    ended = replace(job, ended=time.time(), cause="stopped", reason="the cluster was shut off")
    return replace(ended, status="FAILED", exit_code=LOST_CODE)


def copy_log(
    head: Agent,
    job_id: int,
    file: Path,
    size: int | None = None,
    most: int = logcopy.PART_BYTES,
    attempt: str = "",
) -> None:
    """Nothing is to do while a command that follows the job is writing the copy."""
    with logcopy.opened(file) as copy:
        try:
            if copy:
                copy.turn_to(attempt)
            if copy and copy.offset != size:
                copy.fetch(head, job_id, most)
        except OSError as error:
            raise home.unwritable(file, error) from error


def _finish(nodes: Fleet, waited: Awaited, job: Job, report: Report) -> None:
    rental = nodes.rental
    if not (waited.results and job.started):
        jobs.collected(waited)
        nodes.head.call("collected", job_id=job.id)
        return
    busy = Step("Waiting for the controller, which is fetching the results")
    with locks.cluster(f"results {rental.name}", _FETCH_SECONDS, lambda: report(busy)):
        if waited not in jobs.awaited(rental.name_on_cloud):
            recall(rental, job, report)
            return
        remarks = fetch(nodes.head, waited.results, waited.workdir, job.id, report)
        with suppress(errors.StateError):
            text = json.dumps({"format": 1, "remarks": remarks})
            home.write(logcopy.remarks_path(rental, job.id), text)
        with suppress(errors.NodeUnreachable):  # an autodown may follow at once
            nodes.head.call("collected", job_id=job.id)
        jobs.collected(waited)


def fetch(
    head: Agent, results: Mapping[str, Path], workdir: str | None, job_id: int, report: Report
) -> list[tuple[str, bool]]:
    """Returns what it reported: each text, and whether it is a warning."""
    remarks = []

    def say(event: Event) -> None:
        if isinstance(event, Notice):
            remarks.append((event.text, event.warning))
        report(event)

    _passive(head).call("restore_results")
    for path, folder in results.items():
        fetched = downloads.collect(head, posixpath.join(workdir or "", path), folder, say)
        if fetched.matched:
            say(Notice(f"The result {path} of job {job_id} is in {fetched.path}."))
        else:
            say(Notice(f"The result {path} of job {job_id} was not found on the head.", True))
    return remarks


def _passive(agent: Agent) -> Agent:
    """Fetching results is not activity, or one that keeps failing would keep the GPUs billing."""
    agent.call("stay_passive")
    if again := agent.connect_again:
        agent.connect_again = lambda: _passive(again())
    return agent

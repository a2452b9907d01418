"""The real `port.Host`: the launcher's own steps, on one machine's cloud and head."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sky_ext import errors, parallel, waiting
from sky_ext.cluster import (
    buckets,
    collect,
    launch,
    lookup,
    prepare,
    reach,
    refresh,
    release,
    rent,
    submit,
)
from sky_ext.cluster.fleet import Fleet
from sky_ext.cluster.limits import arm_limits
from sky_ext.cluster.submit import awaited_record, declare_results
from sky_ext.cluster.teardown import stop_as_it_is
from sky_ext.cluster.unattended import holding, sight
from sky_ext.cluster.unattended.sight import Sight
from sky_ext.config import Config, reader
from sky_ext.events import Event, Notice, Step, ignore
from sky_ext.managed import logs, specs
from sky_ext.managed.link import Link
from sky_ext.managed.port import SETUP_KEY, Answer, Seen, Usage
from sky_ext.planner.plans import Plan
from sky_ext.state import book as books
from sky_ext.state import rentals
from sky_ext.state.jobs import Awaited, Job, await_job
from sky_ext.state.managed import Batch, JobRecord, Machine, Placement, Remark, Stage
from sky_ext.state.records import Phase, Rental
from sky_ext.task.spec import Limits
from sky_ext.task.task import Task

_CHECK_SECONDS = 0.3


class RealHost:
    def __init__(self, machine: Machine) -> None:
        self._name, self._own_log = machine.name, logs.of_worker(machine)
        self._link = Link(machine.name)
        self._lap = time.monotonic()
        self._mark = ""
        self._copied: dict[str, int] = {}
        self._said: set[str] = set()

    def close(self) -> None:
        self._link.end()

    def now(self) -> float:
        return time.time()

    def lap(self) -> float:
        before, self._lap = self._lap, time.monotonic()
        return self._lap - before

    def usage(self) -> Usage:
        every = rentals.ever_named(self._name)
        ran = sum(each.meter.totals()[1] for each in every if each.claimed and not each.ended)
        duds = sum(bool(each.meter.ran) and not each.claimed for each in every)
        return Usage(sum(each.meter.totals()[0] for each in every), ran, duds)

    def rent(
        self, stage: Stage, limits: Limits, arrange: Callable[[Plan], Plan], log: int | None
    ) -> tuple[Placement, str]:
        def report(event: Event) -> None:
            """Each round of a long wait would say the same."""
            if isinstance(event, Step | Notice) and event.text not in self._said:
                self._said.add(event.text)
                self.remark(log, event.text)

        config, name = _config(), self._name
        task = replace(holding.restore(stage.held), limits=limits)
        check = waiting.at_most_every(_CHECK_SECONDS, self._still_wanted)
        with waiting.interruptible(check), lookup.locked(name, config, ignore):
            waiting.checkpoint()
            old = rentals.cluster(name)
            if not (nodes := old and reach.try_recorded(old, None)):
                if old:  # no job has been there
                    release.delete_unclaimed(old, config, "its launch did not finish")
                accept = stage.guard != "always"
                nodes = launch.bring_up(name, task, config, False, accept, None, report, arrange)
            with nodes.closed_on_failure():
                prepare.prepare(nodes, task, config, report)
        self._link.adopt(nodes)
        rental = nodes.rental
        return Placement(rental.offer, rental.request, rental.running_cost), nodes.head.boot

    def arm(self, limits: Limits) -> None:
        with self._link.nodes() as nodes:
            if nodes.rental.limits.any:  # else it cannot enforce any
                nodes.rental = rentals.current(nodes.rental)
                nodes.connect()
                arm_limits(nodes, limits, _config())
                nodes.close_workers()

    def submit(self, owner: Batch, jobs: Sequence[tuple[Batch, JobRecord]]) -> None:
        config, found = _config(), []
        base = owner.stages[0].held.task.envs if owner.pool else {}
        with self._link.nodes() as nodes:
            for batch, job in jobs:
                assert job.attempt
                task = holding.restore(batch.stages[job.stage].held)
                task = specs.task_of(batch, job, replace(task, envs={**base, **task.envs}))
                count = (task.num_nodes or 1) if batch.in_pool else nodes.rental.num_nodes
                spec = self._spec(nodes, task, (count, job.attempt.gpus))
                spec.update(declare_results(nodes, task, config, ignore))
                spec.update(specs.extras(batch, job, config.grace_period))
                spec["volumes"] += owner.stages[0].held.task.volumes if owner.pool else ()
                if batch.kind == "job":  # a sweep sends one message, at its end
                    spec["notify"] = task.notify or config.notify
                found.append(spec)
            nodes.head.call("submit_managed", specs=found)

    def set_up(self, stage: Stage) -> None:
        task = replace(holding.restore(stage.held), name="setup", run="true")
        with self._link.nodes() as nodes:
            spec = self._spec(nodes, task, (1, 0))
            spec.update(key=SETUP_KEY, workdir=None, local_results=[], bucket_results=[])
            nodes.head.call("submit_managed", specs=[spec])

    def watch(self, keys: Sequence[str], seconds: float) -> Answer:
        with self._link.nodes() as nodes:
            asked = time.time()
            said = nodes.head.call(
                "watch_managed", keys=keys, since=self._mark, seconds=seconds, stay_awake=True
            )
            boot = nodes.head.boot
        self._mark, skew = said["mark"], min(time.time(), asked + 2 * seconds) - said["now"]
        self._copied = {key: size for key, size in self._copied.items() if key in keys}
        seen = {key: _seen(job, skew) for key, job in said["jobs"].items()}
        return Answer(seen, boot, asked, said["halting"])

    def withdraw(self, keys: Sequence[str], started_too: bool) -> list[str]:
        with self._link.nodes() as nodes:
            return list(nodes.head.call("withdraw_managed", keys=keys, started_too=started_too))

    def copy_log(self, job_id: int | None, key: str, seen: Seen) -> None:
        if self._copied.get(key, 0) != seen.log_size or seen.job.ended:
            with (
                suppress(errors.StateError),
                self._link.nodes() as nodes,
            ):  # a full disk fails no job
                file = self._log(job_id)
                collect.copy_log(nodes.head, seen.job.id, file, seen.log_size, attempt=key)
                self._copied[key] = seen.log_size

    def remark(self, job_id: int | None, text: str) -> None:
        logs.remark(self._log(job_id), text)

    def fetch(self, batch: Batch, job: JobRecord, seen: Seen) -> list[Remark]:
        if not batch.stages[job.stage].held.task.local_results:
            return []
        with self._link.nodes() as nodes:
            return collect.fetch(nodes, _awaited(nodes.rental, batch, job), seen.job, ignore)

    def leave_results(self, batch: Batch, job: JobRecord, trouble: str) -> None:
        if (rental := rentals.cluster(self._name)) and batch.stages[job.stage].held.task.results:
            await_job(replace(_awaited(rental, batch, job), trouble=trouble))

    def settle(self, collected: Sequence[Seen], discarded: Sequence[Seen]) -> None:
        folders = [each.job.workdir for each in discarded if each.job.workdir]
        with self._link.nodes() as nodes:
            ids = [each.job.id for each in collected]
            nodes.head.call("settle_managed", job_ids=ids, discarded=folders)

    def look(self) -> Sight:
        rental = rentals.cluster(self._name)
        return sight.look(rental) if rental else Sight.GONE

    def is_preempted(self) -> bool:
        return bool((rental := rentals.cluster(self._name)) and sight.is_preempted(rental))

    def restart(self, stage: Stage, limits: Limits) -> None:
        config, login, task = _config(), None, None
        with suppress(holding.SecretsMissing):  # the outcome can be read without them
            task = holding.restore(stage.held)
            login = task.registry_login
        with lookup.locked(self._name, config, ignore):
            seen = refresh.one(lookup.find(self._name), config, ignore)
            nodes = rent.resume(seen, limits, login, config, ignore)
            self._link.adopt(nodes)
            if task and nodes.rental.writes_back:
                nodes.connect()
                attached = tuple(replace(each, uploads=()) for each in task.buckets)
                buckets.attach(nodes, replace(task, buckets=attached), config, ignore)

    def save(self) -> None:
        self._link.drop()
        rental = rentals.cluster(self._name)
        if rental and rental.writes_back and rental.phase is not Phase.DELETING:
            config = _config()
            with lookup.locked(self._name, config, ignore), Fleet(rental) as nodes:
                buckets.save(nodes, config, False, ignore)

    def stop(self) -> bool:
        self._link.drop()
        return stop_as_it_is(self._name, _config())

    def delete(self) -> None:
        self._link.drop()
        config = _config()
        with lookup.locked(self._name, config, ignore):
            release.await_creates(self._name)
            found = rentals.all_named(self._name)
            parallel.finish_all(lambda rental: release.delete_unclaimed(rental, config, ""), found)

    def _log(self, job_id: int | None) -> Path:
        return logs.of_job(job_id) if job_id else self._own_log

    def _spec(self, nodes: Fleet, task: Task, size: tuple[int, float]) -> dict[str, Any]:
        spec = submit.spec_of(nodes.rental, task, size, "if-changed")
        return {**spec, "env": {**task.secrets, **spec["env"]}, "notify": None}

    def _still_wanted(self) -> None:
        with books.reading() as book:
            keeper = book.keeper(self._name)
            if not book.machine(self._name).stays or (keeper and keeper.dismissed):
                raise errors.Cancelled("No job needs it any more.")


def _awaited(rental: Rental, batch: Batch, job: JobRecord) -> Awaited:
    assert job.attempt
    stored = batch.stages[job.stage].held.stored
    task = specs.task_of(batch, job, stored.restored(dict.fromkeys(stored.secret_names, "")))
    record = awaited_record(job.attempt.key, rental, task)
    return replace(record, managed=job.id, label=specs.label(batch, job))


def _config() -> Config:
    return reader.load(lenient=True).without_limits()


def _seen(said: dict[str, Any], skew: float) -> Seen:
    times = {key: said[key] and said[key] + skew for key in ("started", "ended")}
    job = Job.from_json({**said, **times})
    return Seen(job, said["log_size"], said.get("restarts"), said["unsaved"], "in_doubt" in said)

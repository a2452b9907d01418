"""Starting one replica with the launcher's steps, and deleting one. Both are safe to repeat."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial

from sky_ext import errors, events, waiting
from sky_ext.agent.serve.service_proxy import is_free
from sky_ext.agent.serve.tunnel import free_port
from sky_ext.cluster import launch, lookup, prepare, reach, rent
from sky_ext.cluster.buckets import Unsaved
from sky_ext.cluster.fleet import Fleet
from sky_ext.cluster.submit import submit
from sky_ext.cluster.teardown import down, stop_as_it_is
from sky_ext.cluster.unattended import holding
from sky_ext.config import Config, reader
from sky_ext.events import Report
from sky_ext.serve import budget, files, placing, rollout, trial, views
from sky_ext.state import keepers, locks, rentals, services
from sky_ext.state.services import Fate, ReplicaRecord, ServiceRecord, Stage, Version
from sky_ext.task.service import fill_probe
from sky_ext.task.spec import GitSource
from sky_ext.task.task import Task

_TURN_SECONDS = 1800  # an interrupted start deletes its own attempt first
_SECRETS_PAUSE = 2.0
_LOOK_SECONDS = 0.5


def start(service: ServiceRecord, replica_id: int) -> None:
    """One try. How it went is in the replica's record afterwards."""
    with suppress(errors.Cancelled, services.ServiceNotFound), _turn(service, replica_id):
        service = services.current(service)
        replica = service.replica(replica_id)
        if not replica or replica.stage not in (Stage.RENTING, Stage.PREPARING):
            return
        if (keeper := keepers.of(replica.cluster)) and keeper.dismissed:
            return
        try:
            with waiting.interruptible(_while_wanted(service, replica_id)):
                _launch(service, replica, partial(_say, service, replica_id))
        except (errors.Cancelled, services.ServiceNotFound):
            raise
        except errors.SkyExtError as error:
            _setback(service, replica, error)


def end(
    service: ServiceRecord,
    replica_id: int,
    report: Report,
    purge: bool = False,
    force: bool = False,
) -> None:
    """Delete a replica that is ENDING or KEPT. Raises unless its cloud confirms that it is gone.

    One with files that its buckets lack is stopped and kept instead, unless `force`.
    """
    with _turn(service, replica_id):
        replica = services.current(service).replica(replica_id)
        if not replica or replica.stage not in (Stage.ENDING, Stage.KEPT):
            return
        try:
            if rentals.all_named(replica.cluster):
                with suppress(errors.ClusterNotFound):  # the user's own `down` was quicker
                    down(replica.cluster, purge=purge, force=force, report=report)
        except Unsaved as error:
            _keep(service, replica, error)
            raise
        with _changing(service, replica_id) as (fresh, replica):
            close(fresh, replica)


def close(service: ServiceRecord, replica: ReplicaRecord) -> None:
    """Record that it is no longer the service's."""
    if replica.stage is not Stage.ENDED:
        service.spent_on_ended += budget.cost_of(replica, time.time())
    if replica.is_unsaved:
        replica.note = ""
    replica.stage, replica.ready, replica.is_unsaved = Stage.ENDED, False, False


def keep_ending(service: ServiceRecord, replica_id: int) -> None:
    """For the controller, which has nobody to raise to."""
    with suppress(services.ServiceNotFound, errors.Cancelled):
        try:
            end(service, replica_id, partial(_say_once, service, replica_id))
        except errors.SkyExtError as error:
            with _changing(service, replica_id) as (_, replica):
                if not (replica.is_unsaved and replica.refusals):
                    files.say(service, f"Replica {replica_id} is not deleted yet. {error.message}")
                replica.refusals += 1
                replica.not_before = time.time() + min(60, rollout.pause(replica.refusals))


def _keep(service: ServiceRecord, replica: ReplicaRecord, error: Unsaved) -> None:
    """One that cannot stop stays ENDING, and so is deleted once its bucket takes the files."""
    is_stopped = stop_as_it_is(replica.cluster, reader.load(lenient=True))
    with _changing(service, replica.id) as (_, fresh):
        fresh.stage = Stage.KEPT if is_stopped else Stage.ENDING
        fresh.is_unsaved, fresh.ready = True, False
        fresh.note = "it may hold files that are not in its buckets"
        if not is_stopped:
            fresh.silent_since = None  # Its guard does not delete it either.
    error.hint = views.about_unsaved(service.name, fresh)


def _launch(service: ServiceRecord, replica: ReplicaRecord, report: Report) -> None:
    version, name = service.version_of(replica), replica.cluster
    config = reader.load(lenient=True).without_limits()
    task = placing.replica_task(holding.restore(version.held), version.spec, replica.on_demand)
    with lookup.locked(name, config, report), _machine(service, replica, task, config) as nodes:
        port = replica.port or _choose_port(service, replica.id, version, nodes)
        own = {"SKYPILOT_SERVE_REPLICA_ID": str(replica.id), "SKY_EXT_SERVE_PORT": str(port)}
        task = replace(task, envs={**task.envs, **own})
        asked = fill_probe(version.spec.probe, {**task.envs, **task.secrets})
        key = files.public_key(service)
        nodes.head.call("equip_replica", probe={**asdict(asked), "port": port}, public_key=key)
        _advance(service, replica.id, Stage.PREPARING, nodes)
        if not nodes.head.call("queue"):  # else a controller that died had got this far
            _prepare(service, replica.id, nodes, task, config, report)
            rental = nodes.rental
            gpus = min(rental.request.gpu_count or rental.gpus_per_node, rental.gpus_per_node)
            size = (rental.num_nodes, gpus)
            submit(nodes, task, size, "if-changed", config, report, is_server=True)
        _advance(service, replica.id, Stage.RUNNING, nodes)


def _prepare(
    service: ServiceRecord,
    replica_id: int,
    nodes: Fleet,
    task: Task,
    config: Config,
    report: Report,
) -> None:
    """A version keeps its first commit, so a replacement or a rollback runs the code that ran."""
    with _changing(service, replica_id) as (fresh, replica):
        commit = fresh.version_of(replica).commit
    if commit and isinstance(task.workdir, GitSource):
        task = replace(task, workdir=replace(task.workdir, ref=commit))
    found = prepare.prepare(nodes, task, config, report)
    with _changing(service, replica_id) as (fresh, replica):
        version = fresh.version_of(replica)
        version.commit = version.commit or found


def _machine(service: ServiceRecord, replica: ReplicaRecord, task: Task, config: Config) -> Fleet:
    name, report = replica.cluster, partial(_say, service, replica.id)
    if replica.stage is Stage.PREPARING:
        return reach.reach(lookup.find(name), None, report)
    accept, old = service.version_of(replica).accept_unenforced, rentals.cluster(name)
    amend = partial(placing.amend, service, replica.id)
    return (old and rent.reuse(old, task, config, accept, None, report)) or launch.bring_up(
        name, task, config, accept_unenforced=accept, report=report, amend=amend
    )


def _choose_port(service: ServiceRecord, replica_id: int, version: Version, nodes: Fleet) -> int:
    """Replicas on this computer share its ports, so only one of them can have the task's."""
    assert version.spec.port
    port, shares = version.spec.port, bool(nodes.rental.nodes[0].login.folder)
    with locks.cluster("the replicas' ports", 60):
        here = [each for one in services.every() for each in one.live if each.place == "local"]
        while shares and (port in {each.port for each in here} or not is_free(port)):
            port = free_port()
        with _changing(service, replica_id) as (_, replica):
            replica.port, replica.place = port, nodes.rental.offer.infra
    return port


def _advance(service: ServiceRecord, replica_id: int, stage: Stage, nodes: Fleet) -> None:
    with _changing(service, replica_id) as (_, replica):
        if not replica.is_active:
            raise errors.Cancelled("The replica is no longer wanted.")
        replica.stage, replica.note, replica.lacks_secrets = stage, "", False
        replica.reserved = nodes.rental.running_cost


def _setback(service: ServiceRecord, replica: ReplicaRecord, error: errors.SkyExtError) -> None:
    rented = bool(rentals.all_named(replica.cluster))
    why = " ".join(str(placing.reworded(error)).split())
    with _changing(service, replica.id) as (fresh, replica):
        if not replica.is_active:
            return
        if why != replica.note:
            files.say(service, f"Replica {replica.id}: {why}")
        replica.lacks_secrets = isinstance(error, holding.SecretsMissing)
        if replica.lacks_secrets:
            replica.note, replica.not_before = why, time.time() + _SECRETS_PAUSE
        elif replica.stage is Stage.PREPARING:
            lost = isinstance(error, errors.NodeUnreachable | errors.ClusterError)
            trial.fail(fresh, replica, Fate.LOST if lost else Fate.EXITED, why)
        elif rented or isinstance(error, errors.InvalidRequest | errors.UsageError):
            trial.fail(fresh, replica, Fate.UNRENTED, why)
        else:
            replica.refusals += 1
            replica.note, replica.reserved, replica.place = why, 0.0, ""
            replica.not_before = time.time() + rollout.pause(replica.refusals)


def _while_wanted(service: ServiceRecord, replica_id: int) -> Callable[[], None]:
    def check() -> None:
        replica = services.current(service).replica(replica_id)
        if not (replica and replica.is_active):
            raise errors.Cancelled("The replica is no longer wanted.")

    return waiting.at_most_every(_LOOK_SECONDS, check)


@contextmanager
def _changing(
    service: ServiceRecord, replica_id: int
) -> Iterator[tuple[ServiceRecord, ReplicaRecord]]:
    with services.changing(service) as fresh:
        if not (replica := fresh.replica(replica_id)):
            raise errors.Cancelled("The replica has ended.")
        yield fresh, replica


@contextmanager
def _turn(service: ServiceRecord, replica_id: int) -> Iterator[None]:
    """A deletion waits for a start to give up, so it finds all that the start has rented."""
    with locks.cluster(f"replica {service.name} {replica_id}", _TURN_SECONDS):
        yield


def _say_once(service: ServiceRecord, replica_id: int, event: events.Event) -> None:
    """The tries at saving a replica's files may go on for days."""
    replica = services.current(service).replica(replica_id)
    if not (replica and replica.is_unsaved):
        _say(service, replica_id, event)


def _say(service: ServiceRecord, replica_id: int, event: events.Event) -> None:
    if isinstance(event, events.Step | events.Notice):
        files.say(service, f"Replica {replica_id}: {event.text}")

"""`status`, `down` and `stop` for any machine, whichever controller has it; `controller down`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from sky_ext import errors, home, names, parallel, waiting
from sky_ext.cluster import teardown
from sky_ext.cluster.status import status as own_status
from sky_ext.cluster.volumes import delete_volume
from sky_ext.controller.client import Client
from sky_ext.controller.listings import last_status, left_machines, merged, rented_machines
from sky_ext.controller.remote import abandoned, cleanup, handlers
from sky_ext.controller.remote.rpc_client import Asleep, RpcClient
from sky_ext.events import Notice, Report, harmless, ignore
from sky_ext.remote import downloads
from sky_ext.state import machines, rentals, rented, volumes
from sky_ext.state.records import Status
from sky_ext.state.rented import NAME
from sky_ext.state.summaries import Cluster

_WINDING_DOWN_SECONDS = 60
_FORCE = "`sky-ext controller down --force` deletes it all the same."


def status(
    patterns: Sequence[str] = (),
    *,
    refresh: bool = False,
    all_owners: bool = False,
    report: Report = ignore,
) -> list[Cluster]:
    """Return the clusters that these names or wildcards select, or all. A refresh adds orphans."""
    if not (refresh or all_owners):
        return last_status(patterns)
    is_current = _refresh_mirror(report)
    mirrored = left_machines()
    if is_current:  # If not, the clouds show the controller's machines as orphans.
        mirrored += rented_machines()

    def list_own(patterns: tuple[str, ...]) -> list[Cluster]:
        found = own_status(patterns, all_owners=all_owners, report=report)
        known = {each.name_on_cloud for each in mirrored} - {""}
        return [each for each in found if each.name_on_cloud not in known]

    return merged(patterns, list_own, mirrored)


def _refresh_mirror(report: Report) -> bool:
    """Ask the rented controller if it runs, and return whether the mirror is now up to date."""
    error = Client(report, "running").catch_up(refresh=True)
    if error and not isinstance(error, Asleep):
        report(Notice(f"{error.message} Its machines show as orphans.", warning=True))
    return not error


def down(name: str, *, purge: bool = False, force: bool = False, report: Report = ignore) -> None:
    """Delete a cluster or an orphan, and return once its cloud confirms that it is gone.

    `force` goes ahead although a bucket could not be saved, or the rented controller has work.
    `purge` forgets the record even if the deletion cannot be confirmed.
    """
    with suppress(errors.StateError):  # No state of this computer may keep a bill running.
        if name == NAME and _has_controller():
            controller_down(force=force, purge=purge, report=report)
            return
    if not _end_elsewhere(name, True, purge, force, harmless(report)):
        teardown.down(name, purge=purge, force=force, report=report)
        with suppress(errors.StateError):
            if _rented_machine(name):
                rented.remove_cluster(name)


def stop(name: str, *, force: bool = False, report: Report = ignore) -> None:
    """End the compute bill of a cluster or an orphan, and keep its disk."""
    if not _end_elsewhere(name, False, False, force, harmless(report)):
        teardown.stop(name, force=force, report=report)


def down_effects(name: str) -> str:
    """Say what `down` would end that its name does not tell: running jobs, or an orphan."""
    if abandoned.named(name):
        return f"{name} was left by a deleted controller. Any results on its disk go with it."
    if machine := _rented_machine(name):
        return f"Deleting {name} also ends {machine.keeper}."
    return teardown.down_effects(name)


def stop_effects(name: str) -> str:
    """Say what a stop loses and still costs. Raise if the cluster cannot stop."""
    if abandoned.named(name):
        return f"{name} was left by a deleted controller. Stopping it keeps its workdir."
    if machine := _rented_machine(name):
        return f"Stopping {name} keeps its workdir, and ends {machine.keeper}."
    effects = teardown.stop_effects(name)
    if name == NAME:
        effects += " Its jobs go on, and are not recovered until a `jobs` command starts it again."
    return effects


def _rented_machine(name: str) -> Cluster | None:
    with suppress(errors.StateError):
        if rented.record() and not rentals.all_named(names.check(name)):
            return next((each for each in rented_machines() if each.name == name), None)
    return None


def _end_elsewhere(name: str, deletes: bool, purge: bool, force: bool, report: Report) -> bool:
    """End a machine of the rented controller, or one that it has left. Return whether it was one.

    The controller must do that itself, since only it can collect the jobs, and it would rent
    another machine in this one's place. So it is started for one that it is known to have.
    """
    client = Client(report, "running").of_machine(name)
    if client.is_rented:
        try:
            client = _awake(client, name)
        except errors.SkyExtError as error:
            if not (record := abandoned.live_controller()):
                cleanup.search()
            elif record.pending:
                text = f"If {name} is its machine, it will rent another until the job is cancelled."
                report(Notice(f"{error.message} {text}", warning=True))
            if record and deletes and not (force or purge) and _may_hold_files(record, name):
                _stop_in_place_of_down(name, report)
        else:
            if client.call(end_machine, name, deletes, purge, force, report):
                client.catch_up(refresh=True)
                return True
    leftovers = abandoned.named(name)
    cleanup.end(leftovers, deletes, purge, report)
    return bool(leftovers)


def _awake(client: Client, name: str) -> Client:
    """Return a client whose controller answers, and start that if the machine is surely its."""
    try:
        client.call(handlers.home_folder)
    except Asleep:
        record = abandoned.live_controller()
        if not (_rented_machine(name) or (record and record.work_on(name))):
            raise
        client = replace(client, reach="start")
        client.call(handlers.home_folder)
    return client


def _may_hold_files(record: rented.Record, name: str) -> bool:
    """Return whether the controller's machine of this name may hold files that are nowhere else."""
    work, known = record.work_on(name), _rented_machine(name)
    return work.has_files if work else bool(known and known.status is Status.STOPPED)


def _stop_in_place_of_down(name: str, report: Report) -> NoReturn:
    hint = f"`sky-ext down {name}` tries again, and with --force deletes it with its files."
    try:
        teardown.stop(name, report=report)
    except errors.SkyExtError as error:
        cause = f"{name} may hold results, and is neither deleted nor stopped. {error.message}"
        raise errors.ClusterError(cause, hint) from error
    cause = f"{name} is stopped and kept, since only the rented controller can fetch its results."
    raise errors.ClusterError(cause, hint)


def end_machine(name: str, deletes: bool, purge: bool, force: bool, report: Report) -> bool:
    """Delete or stop a machine, as a handler. Return False if this controller has no such one."""
    name = next((each.name for each in rentals.present() if each.name_on_cloud == name), name)
    if not (rentals.all_named(name) or machines.named(name)):
        return False
    if not (rentals.all_named(name) or machines.owner_of(name)):
        return True  # It has gone since the user's computer last asked.
    if deletes:
        teardown.down(name, purge=purge, force=force, report=report)
    else:
        teardown.stop(name, force=force, report=report)
    return True


def controller_down(*, force: bool = False, purge: bool = False, report: Report = ignore) -> None:
    """Fetch what waits on the rented controller, and delete it. Refuse while it has work."""
    report = harmless(report)
    if not _has_controller():
        hint = "`sky-ext status --refresh` lists all machines, with or without a record."
        raise errors.ClusterNotFound("There is no rented controller.", hint)
    if force or purge:
        parallel.within(_WINDING_DOWN_SECONDS, Client(report, "running").catch_up)
        record = rented.record()
        _delete_controller(True, purge, report)
        if record and (record.work or record.pending):
            work = ", ".join(record.work) or "what it was last sent"
            text = f"Nothing looks after {work} any more, and machines may be billing."
            advice = "`sky-ext status --refresh` lists them, and `sky-ext down` deletes them."
            report(Notice(f"{text} {advice}", warning=True))
        return
    with rented.lock():
        _await_idle(Client(report))
        _take_checkpoints(Client(report).rented)
        _delete_controller(False, purge, report)
    if running := [each.cluster.name for each in abandoned.leftovers() if each.is_running]:
        raise errors.ClusterError(
            f"The controller is gone, but it has left {names.first_few(running)} billing.",
            "End those with `sky-ext jobs cancel`, `serve down`, `gateway down` or `down`.",
        )


def _has_controller() -> bool:
    """Return whether anything of a rented controller is recorded, if only its volume."""
    has_volume = NAME in [each.name for each in volumes.list_volumes()]
    return bool(rentals.all_named(NAME) or rented.record() or has_volume)


def _await_idle(client: Client) -> None:
    """Raise unless the controller has no work. What has been told to end gets the time for that."""
    for _ in waiting.poll(_WINDING_DOWN_SECONDS, 0.5, 3):
        if error := client.catch_up(refresh=True):
            cause = f"The rented controller may have work. {error.message}"
            raise errors.ClusterError(cause, _FORCE) from error
        record = abandoned.live_controller()
        if not (record and (record.pending or record.work)):
            return
        if not record.is_winding_down:
            break
    assert record
    raise errors.ClusterError(
        f"The rented controller has work: {', '.join(record.work)}.",
        "Wait, or end it with `sky-ext jobs cancel`, `jobs pool down`, `serve down`, "
        f"`gateway down` or `down`. {_FORCE}",
    )


def _take_checkpoints(client: Client) -> None:
    """Bring home the checkpoints that failed and cancelled jobs have left on the controller."""
    kept = (each.job.checkpoint for each in rented.jobs_with_saves())
    if not (abandoned.live_controller() and any(each and not each.bucket for each in kept)):
        return
    try:
        there = str(client.call(handlers.home_folder) / "checkpoints")
        with RpcClient(client.report, client.reach).agent() as nodes:
            if downloads.exists(nodes.head, there):
                downloads.download(nodes.head, there, home.folder(), client.report)
    except errors.SkyExtError as error:
        cause = f"The rented controller has checkpoints that are not here. {error.message}"
        hint = f"`sky-ext jobs clean --all` deletes them. {_FORCE}"
        raise errors.ClusterError(cause, hint) from error


def _delete_controller(force: bool, purge: bool, report: Report) -> None:
    if rentals.all_named(NAME):
        teardown.down(NAME, purge=purge, report=report)
    cleanup.search()
    if not force:
        abandoned.check_volume()
    remove_volume(purge)


def remove_volume(purge: bool = False) -> None:
    """Delete the controller's volume, if it has one and its machine is gone."""
    if not rentals.all_named(NAME):
        with suppress(errors.UsageError):  # It has none.
            delete_volume(NAME, purge=purge)

"""`down` and `stop`."""

from __future__ import annotations

from contextlib import ExitStack, suppress

from sky_ext import errors, names, parallel
from sky_ext.cluster import stored
from sky_ext.config import Config
from sky_ext.config import reader as config_file
from sky_ext.events import Notice, Report, Step, harmless, ignore
from sky_ext.provision.instances import InstanceState
from sky_ext.provision.offers import Feature
from sky_ext.provision.registry import Cloud
from sky_ext.state import database, locks
from sky_ext.state.records import Record, Status

_LOCK_SECONDS = 900  # an interrupted launch deletes its own attempt first
_PROMPT_SECONDS = 3  # a launch that has no record yet may sit at its prompt for ever


def down(name: str, *, purge: bool = False, force: bool = False, report: Report = ignore) -> None:
    """Delete a cluster or an orphan, and return once its cloud confirms that it is gone.

    `force` goes ahead although a bucket could not be saved. `purge` forgets the record even if
    the deletion cannot be confirmed.
    """
    report = harmless(report)
    config = config_file.load(report, lenient=True)
    with locks.going_down(names.check(name), _LOCK_SECONDS), ExitStack() as stack:
        existed = database.cluster(name)
        waiting = Step(f"Interrupting the command that is working on {name}")
        try:
            seconds = _LOCK_SECONDS if existed else _PROMPT_SECONDS
            stack.enter_context(locks.cluster(name, seconds, lambda: report(waiting)))
        except locks.Busy:
            if database.cluster(name):
                stack.enter_context(locks.cluster(name, _LOCK_SECONDS))
        if record := database.cluster(name):
            _down(record, config, purge, force, report)
        elif not existed:
            _down_orphans(name, config, report)


def stop(name: str, *, force: bool = False, report: Report = ignore) -> None:
    """End a cluster's compute bill and keep its disk."""
    report = harmless(report)
    config = config_file.load(report, lenient=True)
    with stored.locked(name, config, report), locks.yields_to_down(name):
        record = stored.find(name)
        cloud = stored.cloud_of(record, config)
        _check_can_stop(record, cloud)
        stored.confirm_account(record, cloud)
        if not cloud.api.query_instances(record.name_on_cloud, record.provider_config):
            raise errors.ClusterError(
                f"Cluster {name!r} has no nodes left to stop.", f"Run `sky-ext down {name}`."
            )
        _save_work(record, config, force or record.status is Status.STOPPED, report)
        halt(record, cloud, config, report)


def stop_effects(name: str) -> str:
    """What a stop loses and still costs. Raises if the cluster cannot stop."""
    record = stored.find(name)
    cloud = stored.cloud_of(record, config_file.load(lenient=True))
    _check_can_stop(record, cloud)
    loses = cloud.capabilities.stop_loses
    return (
        f"Stopping {name} ends its jobs and keeps the workdir."
        + (f" It wipes {loses}." if loses else "")
        + f" Storage then costs ${record.stopped_cost:.3f}/h"
        + f" (${record.stopped_cost * 730:.2f} a month)."
    )


def terminate(record: Record, cloud: Cloud, reason: str = "") -> None:
    record.status, record.reason = Status.DELETING, ""
    with suppress(errors.StateError):  # a full disk must not keep a machine billing
        database.save(record)
    try:
        cloud.api.terminate_instances(record.name_on_cloud, record.provider_config)
    except errors.CloudError as error:
        record.reason = error.message
        database.save(record)
        raise
    stored.close(record, reason)


def halt(record: Record, cloud: Cloud, config: Config, report: Report) -> None:
    from sky_ext.cluster import booting, guards

    report(Step(f"Stopping {record.name}"))
    if record.status is not Status.STOPPED:
        record.status, record.reason = Status.DEGRADED, "its stop is not confirmed"
        record.stop_cause = guards.BY_USER
    with suppress(errors.StateError):
        database.save(record)
    name, provider, stopped = record.name_on_cloud, record.provider_config, InstanceState.STOPPED
    cloud.optional.stop_instances(name, provider)
    progress, timeout = booting.progress_of(report), config.provision_timeout
    cloud.api.wait_instances(record.offer["region"], name, stopped, provider, timeout, progress)
    record.status, record.reason, record.stale = Status.STOPPED, "", ""
    record.meter.change(record.stopped_cost, running=False)
    database.save(record)


def _down(record: Record, config: Config, purge: bool, force: bool, report: Report) -> None:
    name = record.name
    try:
        cloud = stored.cloud_of(record, config)
        stored.confirm_account(record, cloud)
        if record.writes_back and record.status is not Status.DELETING:
            _save_work(record, config, force or purge, report)
        report(Step(f"Deleting {name}"))
        terminate(record, cloud)
    except (errors.CloudError, errors.PluginError) as error:
        if purge:
            stored.close(record, "purged without confirmation")
            text = f"Forgot {name}, which may still be billing as {record.name_on_cloud}"
            report(Notice(f"{text}: {error.message} Check the cloud's console.", warning=True))
        elif isinstance(error, errors.AccountMismatch):
            raise
        else:
            again = f"It may be billing, so it stays in `status`. Run `sky-ext down {name}` again."
            message = f"Cluster {name!r} is not confirmed gone. {error.message}"
            raise type(error)(message, "\n".join(filter(None, (error.hint, again)))) from error


def _down_orphans(name: str, config: Config, report: Report) -> None:
    from sky_ext.cluster import orphans

    found, failures = orphans.named(name, config)
    for orphan in found:
        report(Step(f"Deleting the orphan {name} on {orphan.infra}: {orphan.contents}"))
    for outcome in parallel.attempt_all(orphans.Orphan.delete, found):
        if isinstance(outcome, Exception):
            raise outcome
    if found or database.last_closed(name):
        for failure in failures:
            report(Notice(f"Could not look for orphans everywhere: {failure.message}", True))
    elif failures:
        message = f"There is no record of {name!r}, and a cloud could not be asked for orphans."
        raise errors.CloudUnreachable(f"{message} {failures[0].message}", failures[0].hint)
    else:
        raise stored.not_found(name)


def _check_can_stop(record: Record, cloud: Cloud) -> None:
    reason = cloud.lacks(Feature.STOP, stored.offer_of(record))
    if record.status is Status.DELETING:
        reason = "It is being deleted."
    if reason or not cloud.has("stop_instances"):
        raise errors.Unsupported(
            f"Cluster {record.name!r} cannot be stopped. {reason or ''}".strip(),
            f"Save your results with `sky-ext download`, then run `sky-ext down {record.name}`.",
        )


def _save_work(record: Record, config: Config, force: bool, report: Report) -> None:
    """Write buckets back, and tell guards that the coming gap is a stop and not a restart."""
    if not (record.writes_back or record.armed) or not record.setup_begun:
        return
    from sky_ext.cluster import buckets, fleet

    with fleet.Fleet(record) as nodes:
        if record.writes_back:
            buckets.save(nodes, config, force, report)
        with suppress(errors.NodeError, errors.StateError):
            if record.armed and record.status is not Status.STOPPED:
                nodes.connect()
                parallel.map_all(lambda agent: agent.call("expect_stop"), nodes.agents)

"""`stop`."""

from __future__ import annotations

from contextlib import suppress

from sky_ext import errors, names
from sky_ext.cluster import ending, lookup
from sky_ext.cluster.buckets import save
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.cluster.rent import release
from sky_ext.cluster.status import orphans, refresh
from sky_ext.config import Config, reader
from sky_ext.events import Notice, Report, harmless, ignore
from sky_ext.offers import Feature
from sky_ext.provision.instances import CloudCluster
from sky_ext.provision.registry import Cloud
from sky_ext.state import keepers, rentals
from sky_ext.state.records import Phase, Rental


def stop(name: str, *, force: bool = False, report: Report = ignore) -> None:
    """End the compute bill of a cluster or an orphan, and keep its disk."""
    report = harmless(report)
    config = reader.load(report, lenient=True)
    with ending.even_unrecorded(name, report), lookup.locked(name, config, report):
        if not (found := ending.records(name, report)):
            return _stop_orphan(name, config, found is not None, report)
        rental = found[0]
        cloud = lookup.cloud_of(rental, config)
        _check_can_stop(rental, cloud)
        rental = lookup.confirm_account(rental, cloud)
        ending.dismiss_keeper(name, True, report)
        if not cloud.api.query_instances(rental.name_on_cloud, rental.provider_config):
            raise errors.ClusterError(
                f"Cluster {name!r} has no nodes left to stop.", f"Run `sky-ext down {name}`."
            )
        with Fleet(rental) as nodes:
            if rental.writes_back:
                save.save(nodes, config, force or rental.phase is Phase.STOPPED, report)
            wipes = cloud.capabilities.stop_loses
            if (rental.armed or wipes) and nodes.rental.phase is not Phase.STOPPED:
                _tell_nodes(nodes, force, report)
        ending.save_logs(nodes.rental, True, report)
        release.stop(nodes.rental, cloud, config.provision_timeout, report)
    return None


def stop_as_it_is(name: str, config: Config) -> bool:
    """Stop a machine that the controller keeps for its files. Return False if it cannot stop."""
    with lookup.locked(name, config, ignore):
        if not (rental := rentals.cluster(name)):
            return True
        cloud = lookup.cloud_of(rental, config)
        rental = refresh.one(rental, config, ignore).rental
        if rental.ended or not rental.meter.running:
            return True
        if cloud.lacks(Feature.STOP, rental.offer):
            return False
        release.stop(rental, cloud, config.provision_timeout, ignore)
    return True


def stop_effects(name: str) -> str:
    """What a stop loses and still costs. Raises if the cluster cannot stop."""
    config = reader.load(lenient=True)
    if not (found := ending.records(names.check(name), ignore)):
        return _orphan_effects(name, _orphan(name, config, found is not None, ignore)[0])
    rental = found[0]
    cloud = lookup.cloud_of(rental, config)
    _check_can_stop(rental, cloud)
    loses, keeper = cloud.capabilities.stop_loses, None
    with suppress(errors.StateError):  # A damaged state must not keep a bill running.
        keeper = keepers.of(name)
    return (
        f"Stopping {name} ends its jobs and keeps the workdir."
        + (f" It also ends {keeper.title}." if keeper else "")
        + (f" It wipes {loses}." if loses else "")
        + f" Storage then costs ${rental.stopped_cost:.3f}/h"
        + f" (${rental.stopped_cost * 730:.2f} a month)."
    )


def _tell_nodes(nodes: Fleet, force: bool, report: Report) -> None:
    """They keep what the stop would wipe, and their guards do not take the gap for a restart."""
    lost = ""
    with suppress(errors.NodeError, errors.StateError):
        nodes.connect()
        for agent, problems in zip(nodes.agents, nodes.call_all("expect_stop"), strict=True):
            lost += "".join(f"\n  {agent.label}: {problem}." for problem in problems)
    message = f"Stopping {nodes.rental.name!r} would lose files:{lost}"
    if lost and force:
        report(Notice(message, warning=True))
    elif lost:
        hint = "It still bills. Make room, or `sky-ext download` them. To go ahead, add --force."
        raise errors.ClusterError(message, hint)


def _stop_orphan(name: str, config: Config, has_state: bool, report: Report) -> None:
    orphan, cluster = _orphan(name, config, has_state, report)
    release.stop_unrecorded(cluster, orphan.cloud, config.provision_timeout, report)
    text = f"{name} has no record here, so only {orphan.cloud.title}'s console, or the computer"
    report(Notice(f"{text} that launched it, can start it again."))


def _orphan(
    name: str, config: Config, has_state: bool, report: Report
) -> tuple[orphans.Orphan, CloudCluster]:
    if not (found := orphans.named(name, config, has_state, report)):
        raise lookup.not_found(name)
    orphan, hint = found[0], f"`sky-ext down {name}` deletes it."
    if not (isinstance(orphan.thing, CloudCluster) and orphan.num_nodes):
        raise errors.ClusterError(f"The orphan {name!r} has no nodes to stop.", hint)
    if (reason := orphan.cloud.lacks(Feature.STOP)) or not orphan.cloud.has("stop_instances"):
        message = f"The orphan {name!r} cannot be stopped. {reason or ''}"
        raise errors.Unsupported(message.strip(), hint)
    return orphan, orphan.thing


def _orphan_effects(name: str, orphan: orphans.Orphan) -> str:
    """With no record of its offer, only what holds for the whole cloud is known."""
    declared = orphan.cloud.capabilities
    return (
        f"{name} is an orphan: {orphan.name.name_on_cloud} on {orphan.infra} has no record here. "
        "Stopping it ends its jobs, and saves no bucket."
        + (f" It wipes {declared.stop_loses}." if declared.stop_loses else "")
        + f" {declared.caveats.get(Feature.STOP, '')}".rstrip()
    )


def _check_can_stop(rental: Rental, cloud: Cloud) -> None:
    reason = cloud.lacks(Feature.STOP, rental.offer)
    if rental.phase is Phase.DELETING:
        reason = "It is being deleted."
    if reason or not cloud.has("stop_instances"):
        raise errors.Unsupported(
            f"Cluster {rental.name!r} cannot be stopped. {reason or ''}".strip(),
            f"Save your results with `sky-ext download`, then run `sky-ext down {rental.name}`.",
        )

"""Writes buckets back before a stop or a down."""

from __future__ import annotations

from contextlib import suppress

from sky_ext import errors, names, parallel
from sky_ext.cluster import lookup
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.cluster.status import refresh
from sky_ext.config import Config
from sky_ext.events import Notice, Report, Step
from sky_ext.provision.instances import InstanceState
from sky_ext.state import rentals
from sky_ext.state.records import Phase


class Unsaved(errors.ClusterError):
    """A cluster may hold the only copy of files that were meant for its buckets."""


def save(nodes: Fleet, config: Config, force: bool, report: Report) -> None:
    """`nodes` is not connected yet. Unless `force`, raises if a file may be unsaved."""
    name = nodes.rental.name
    report(Step(f"Saving {name}'s files to its buckets"))
    try:
        problems = _reach(nodes, config, report)
    except (errors.NodeError, errors.StateError) as error:  # such as a lost SSH key
        problems = [error.message.rstrip(".")]
    if not force:  # the jobs are ended only once it looks as if this will not be refused
        problems += _flush(nodes, final=False)
    if force or not problems:
        with suppress(errors.NodeError, KeyError):  # a lost head has no jobs
            reason = "the cluster is being shut off"
            nodes.head.call("cancel", job_ids=None, reason=reason, cause="stopped")
        problems += _flush(nodes, final=True)
    nodes.rental = rentals.flushed(nodes.rental, not problems)
    lines = "".join(f"\n  {problem}." for problem in problems)
    message = f"Cluster {name!r} may hold files that are not in its buckets:{lines}"
    if problems and force:
        report(Notice(message, warning=True))
    elif problems:
        secrets = "".join(f" --secret {secret}" for secret in nodes.rental.secrets_needed)
        raise Unsaved(
            message,
            f"It is kept, and still bills. `sky-ext start {name}{secrets}`, or a launch "
            "with those buckets, saves them, and `sky-ext download` fetches them. To go ahead "
            "without them, add --force.",
        )


def _reach(nodes: Fleet, config: Config, report: Report) -> list[str]:
    """Connect to the nodes that run. Returns what is wrong with those that cannot be asked."""
    rental = nodes.rental
    if rental.phase is not Phase.STOPPED and not nodes.connect():
        return []
    cloud = lookup.cloud_of(rental, config)
    instances = cloud.api.query_instances(rental.name_on_cloud, rental.provider_config)
    if all(each.state is InstanceState.DELETING for each in instances.values()):
        return []
    # This learns new addresses, or whether a node that stopped itself had saved.
    rental = nodes.rental = refresh.one(rental, config, report).rental
    if rental.phase is Phase.STOPPED:
        stopped = "it is stopped, and its last write-back failed or is not known"
        return [] if rental.saved else [stopped]
    return [
        f"{names.label(rank)} does not answer ({error.message.rstrip('.')})"
        for rank, error in nodes.connect().items()
        if rental.nodes[rank].instance_id in instances and not rental.saved
    ]


def _flush(nodes: Fleet, final: bool) -> list[str]:
    agents, problems = nodes.agents, []
    outcomes = parallel.attempt_all(lambda agent: agent.call("flush", final=final), agents)
    for agent, outcome in zip(agents, outcomes, strict=True):
        if isinstance(outcome, errors.NodeError):
            problems.append(outcome.message.rstrip("."))
        elif isinstance(outcome, Exception):
            raise outcome
        else:
            problems += [f"{agent.label}: {sentence}" for sentence in outcome]
    return problems

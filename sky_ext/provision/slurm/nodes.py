"""A site's clusters as `Node`s, from what Slurm says of each job and what its folders say."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass
from typing import Any

from sky_ext import errors, names, parallel
from sky_ext.provision import kit, unprivileged
from sky_ext.provision.instances import (
    CloudCluster,
    Endpoint,
    InstanceInfo,
    InstanceState,
    PartlyListed,
)
from sky_ext.provision.kit import openssh
from sky_ext.provision.slurm import api
from sky_ext.provision.slurm.api import Look, Place
from sky_ext.provision.slurm.host import batch, records
from sky_ext.provision.slurm.host.commands import SUSPENDED
from sky_ext.provision.slurm.settings import Settings
from sky_ext.provision.unprivileged.host import nodes as folders
from sky_ext.routes import Route

_SUBMIT_SECONDS = 180.0  # A start that has no job after this long was cut off.
_OUR_CAUSES = ("stop", "halt", "guard")
# No amount of waiting mends these. Limits on a user's or a group's total do pass, and are not here.
_HOPELESS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|DependencyNeverSatisfied"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed|MaxMemPerLimit|QOSMin|Max\w*Per(Job|Node)"
    r"|not permitted to use this partition|can't use this partition"
)
# A total never has room for a job that is past it all by itself.
_TOTAL = re.compile(r"(?i)(Grp|Max)(Cpu|Mem|Memory|Node|GRES)(Per(User|Account))?(Limit)?$")
_MEANINGS = {
    "None": "Slurm has yet to look at it",
    "Resources": "it waits for nodes to become free",
    "Priority": "other jobs are ahead of it",
}
_ENDINGS = {
    "TIMEOUT": "reached its time limit",
    "PREEMPTED": "was preempted",
    "NODE_FAIL": "lost a node",
    "BOOT_FAIL": "got a node that did not boot",
    "OUT_OF_MEMORY": "ran out of memory",
    "CANCELLED": "was cancelled outside sky-ext",
}
_CAUSES = {
    "time_limit": "reached its time limit",
    "signal": "was preempted or cancelled",
    "lost": "ended without a word from its node",
}
_FOLDER_HINT = "Set `folder` to one that the login node and the compute nodes can all write."


@dataclass(frozen=True, kw_only=True)
class Node(kit.Node):
    """One node of an allocation."""

    job_id: str = ""
    failure: errors.CloudError | None = None  # This is why waiting for it to run is of no use.


@dataclass(frozen=True)
class _Reading:
    state: InstanceState
    reason: str
    failure: errors.CloudError | None = None
    is_suspended: bool = False


def list_clusters(settings: Settings) -> list[CloudCluster]:
    """List every site's clusters, from a look that may be half a minute old."""
    try:
        places = [Place.of_site(name, site) for name, site in settings.sites().items()]
    except errors.CredentialsMissing:
        return []  # A cluster whose site has left config.yaml is still asked about by its record.
    looks = parallel.attempt_all(api.listing, places)
    found: dict[str, CloudCluster] = {}
    for look in looks:
        if isinstance(look, Look):
            found |= _clusters(look.place, look)
    # A task may name a folder of its own. Without this, each poll would ask about it directly.
    covered = {look.place for look in looks if isinstance(look, Look)}
    answered = {place.site for place in covered}
    others = [at for at in api.watched() if at.account and at.site in answered]
    for look in parallel.attempt_all(api.listing, set(others) - covered):
        if isinstance(look, Look):
            found = _clusters(look.place, look) | found
    if failures := errors.cloud_failures(looks, one_must_work=len(places) == 1):
        said = " ".join(each.message for each in failures)
        raise PartlyListed(said, failures[0].hint, list(found.values()))
    return list(found.values())


def nodes_of(place: Place, name: str, look: Look) -> list[Node]:
    """Return a cluster's nodes by rank, and none only if it has neither a folder nor a job."""
    cluster = look.clusters.get(name)
    if not cluster or not (cluster["nodes"] or cluster["job"]):
        return []
    job_id = (cluster["job"] or {}).get("id") or cluster["request"].get("job", "")
    if not cluster["nodes"]:
        reason = f"job {job_id} has lost its folder"
        head = names.node(name, 0)
        return [Node(id=head, cluster=name, rank=0, state=InstanceState.DELETING, reason=reason)]
    nodes = []
    for folder in cluster["nodes"]:
        reading = _read(place, cluster, folder, time.time() + look.clock_ahead)
        ends_at = _ends_at(cluster) if reading.state is InstanceState.RUNNING else None
        nodes.append(
            Node(
                id=names.node(name, folder["rank"]),
                cluster=name,
                rank=folder["rank"],
                state=reading.state,
                reason=reading.reason,
                hourly_cost=0.0,
                info=_info(place, name, cluster, folder, look.place.account or ""),
                ends_at=ends_at and ends_at - look.clock_ahead,
                is_suspended=reading.is_suspended,
                job_id=job_id,
                failure=reading.failure,
            )
        )
    return nodes


def _clusters(place: Place, look: Look) -> dict[str, CloudCluster]:
    found = {name: nodes_of(place, name, look) for name in look.clusters if names.parse(name)}
    return {
        name: CloudCluster(name, place.site, place.provider_config(len(nodes)), kit.statuses(nodes))
        for name, nodes in found.items()
        if nodes
    }


def _read(place: Place, cluster: dict[str, Any], folder: dict[str, Any], now: float) -> _Reading:
    """Tell what one node is doing."""
    job, request, phase = cluster["job"], cluster["request"], folder["phase"]
    if job and job["state"] == "RUNNING" and phase == "running":
        return _Reading(InstanceState.RUNNING, f"job {job['id']} is running")
    if job and job["state"] in SUSPENDED:
        return _suspended(job, cluster)
    if job and job["state"] == "PENDING" and phase == "waiting":
        return _queued(place, job, request, now)
    if job and job["state"] != "COMPLETING" and phase != "stopped":
        return _Reading(InstanceState.PENDING, f"job {job['id']} is starting")
    if job and job["state"] == "RUNNING" and _is_unheard(cluster["nodes"][0]):
        # It may have been resumed just now. A head that is truly lost ends its job.
        return _Reading(InstanceState.PENDING, f"job {job['id']} runs, and its head is silent")
    if job and job["state"] != "PENDING":
        ending = _ended(place, cluster, folder)
        # A worker that has ended is not on its way out while the head keeps the allocation.
        if folder["rank"] and cluster["nodes"][0]["phase"] == "running":
            return ending
        return _Reading(InstanceState.STOPPING, f"job {job['id']} is ending")
    if phase != "stopped" and not cluster["ending"]:
        if now - request.get("asked", folder["created"]) < _SUBMIT_SECONDS or request.get("job"):
            return _Reading(InstanceState.PENDING, "its job is being submitted")
        return _Reading(InstanceState.STOPPED, "its job was never submitted")
    return _ended(place, cluster, folder)


def _suspended(job: dict[str, str], cluster: dict[str, Any]) -> _Reading:
    why = "" if job["reason"] == "None" else f" ({job['reason']})"
    text = f"Slurm has suspended job {job['id']}{why}, which goes on once Slurm resumes it"
    # Gang scheduling may suspend a job as it starts. It is then still waiting for its turn.
    if all(node["phase"] == "waiting" for node in cluster["nodes"]):
        return _Reading(InstanceState.QUEUED, text)
    return _Reading(InstanceState.PENDING, text, is_suspended=True)


def _is_unheard(folder: dict[str, Any]) -> bool:
    """Tell whether a node counts as stopped only because its lease has run out."""
    return folder["phase"] == "stopped" and not folder["ended"]["at"]


def _queued(place: Place, job: dict[str, str], request: dict[str, Any], now: float) -> _Reading:
    reason, failure = job["reason"], None
    text = f"{reason}: {_MEANINGS[reason]}" if reason in _MEANINGS else reason
    if job["start"].isdigit() and float(job["start"]) > now + 60:
        start = time.localtime(float(job["start"]) - now + time.time())
        text += f"; Slurm expects it to start by {time.strftime('%a %H:%M', start)}"
    excess = request.get("excess") if _TOTAL.search(reason) else ""
    if excess or _HOPELESS.search(reason):
        why = f"{reason}, and {excess}" if excess else reason
        failure = errors.InvalidRequest(
            f"slurm/{place.site} would never start the job. Slurm's reason is: {why}.\n"
            f"  It was submitted with: {' '.join(request.get('flags', ()))}",
            place.settings_hint,
        )
    return _Reading(InstanceState.QUEUED, f"{text} (Slurm job {job['id']})", failure)


def _ended(place: Place, cluster: dict[str, Any], folder: dict[str, Any]) -> _Reading:
    """Tell why a node's allocation has ended. Its own word comes first, then Slurm's."""
    ending, title = cluster["ending"], f"Slurm job {cluster['request'].get('job', '')}".strip()
    state, exit_code = ending.get("state", ""), ending.get("exit_code")
    # Workers are signalled once the head has gone, so the head's cause is theirs too.
    ended = cluster["nodes"][0]["ended"] or folder["ended"] or {}
    cause, detail = ended.get("cause", "lost"), ended.get("detail", "")
    if cause in _OUR_CAUSES:
        return _Reading(InstanceState.STOPPED, "stopped")
    if cause == "refused":
        refusal = errors.InvalidRequest(detail, place.settings_hint)
        return _Reading(InstanceState.STOPPED, " ".join(detail.split()), refusal)
    if state == "DEADLINE" or exit_code == batch.TOO_LATE:
        text = f"{title} had not started by its deadline (DEADLINE)"
        late = errors.QueueTimeout(f"{text}.", "Raise queue_timeout in config.yaml.")
        return _Reading(InstanceState.PREEMPTED, text, late)
    if exit_code in (batch.NOT_SHARED, batch.READ_ONLY):
        verb = "see" if exit_code == batch.NOT_SHARED else "write to"
        text = f"the compute node of {title} cannot {verb} {place.folder}"
        unshared = errors.InvalidRequest(f"On slurm/{place.site}, {text}.", _FOLDER_HINT)
        return _Reading(InstanceState.STOPPED, text, unshared)
    has_begun = state == "FAILED" or (cluster["allocation"] and state not in _ENDINGS)
    if cause == "failed" or (has_begun and cause == "lost" and not folder["started"]):
        said = "\n".join(filter(None, (ending.get("log", "").strip(), detail)))
        said = said or f"{ending.get('reason')}, exit code {exit_code}"
        failed = errors.InvalidRequest(f"{title} could not start its node:\n{said}")
        last = said.splitlines()[-1]
        return _Reading(InstanceState.STOPPED, f"{title} could not start its node: {last}", failed)
    # Slurm sees an ordinary end if the node leaves in the grace time, and a timeout just after it.
    is_past_grace = state == "TIMEOUT" and cluster["request"].get("grace_seconds")
    if cause == "signal" and (state in ("COMPLETED", "FAILED") or is_past_grace):
        state = "PREEMPTED"
    if cause != "time_limit" and state in _ENDINGS:
        return _Reading(InstanceState.PREEMPTED, f"{title} {_ENDINGS[state]}")
    return _Reading(InstanceState.PREEMPTED, f"{title} {_CAUSES.get(cause, _CAUSES['lost'])}")


def _ends_at(cluster: dict[str, Any]) -> float | None:
    if not cluster["allocation"].get("ends_at"):
        return None
    end = cluster["job"]["end"]
    return float(end if end.isdigit() else cluster["allocation"]["ends_at"])


def _info(
    place: Place, name: str, cluster: dict[str, Any], folder: dict[str, Any], user: str
) -> InstanceInfo:
    rank, ips = folder["rank"], cluster["allocation"].get("ips")
    hosts, ports = cluster["allocation"].get("hosts"), cluster["ports"].get("ports", ())
    runs = folder["phase"] == "running" and folder["devices"] is not None
    return InstanceInfo(
        names.node(name, rank),
        ips[rank] if ips else "",
        ssh_user=user,
        ports={port: Endpoint(hosts[rank], port) for port in ports} if runs and hosts else {},
        started=folder["boot"],
        route=_route(place, folder["home"], rank),
        devices=tuple(folder["devices"]) if runs else None,
    )


def _route(place: Place, home: str, rank: int) -> Route:
    """Return the way to a node, which looks up the job each time and so outlasts an allocation."""
    head = records.sibling(home, 0)

    def on_login(words: list[str]) -> list[str]:
        return [*place.ssh.command(), unprivileged.join(words)]

    def in_allocation(words: list[str]) -> list[str]:
        return on_login(folders.command(head, batch.__name__, "enter", head, str(rank), *words))

    hint = place.ssh.hint
    return unprivileged.route(home, in_allocation, on_login, channels=openssh.CHANNELS, hint=hint)

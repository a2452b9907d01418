"""The one wait for a cluster's nodes to run or to stop."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace

from sky_ext import waiting
from sky_ext.errors import BadHost, CloudUnreachable, WaitTimeout
from sky_ext.provision.contract import Progress
from sky_ext.provision.instances import InstanceState, InstanceStatus
from sky_ext.provision.kit.nodes import N, one_per_rank
from sky_ext.provision.kit.primitives import Dead, Outlook, Pause, Primitives, Waiting

_SLOW = "A large image may need a longer provision_timeout in config.yaml."
_BILLING = "It may still be billing. Run the command again."
_FIRST_GAP, _QUICK_GAP = 0.1, 1.0
_LATE_BY = 0.01  # of the time waited so far, if that is more than the quick gap

_starting: dict[int, str] = {}  # the cloud of each cluster that this process is waiting for


def until(cluster: Primitives[N], goal: InstanceState, timeout: float, progress: Progress) -> None:
    """The nodes carry on while the cloud's API is out, so an outage ends only with the deadline."""
    if goal is InstanceState.RUNNING:
        _starting[id(cluster)] = cluster.cloud
    try:
        _until(cluster, goal, timeout, progress)
    finally:
        _starting.pop(id(cluster), None)


def _until(cluster: Primitives[N], goal: InstanceState, timeout: float, progress: Progress) -> None:
    starting = goal is InstanceState.RUNNING
    wanted = cluster.size if starting else 1  # a cluster that has lost a node can still be stopped
    seen: list[N] = []
    polls = _polls(cluster, timeout) if starting else waiting.poll(timeout, 0.1, cluster.poll_gap)
    for _ in polls:
        try:
            nodes = one_per_rank(cluster.look()) if starting else cluster.nodes()
            outlooks = [
                (n, cluster.starting(n) if starting else cluster.stopping(n)) for n in nodes
            ]
        except CloudUnreachable as error:
            outage: CloudUnreachable | None = error
            progress({cluster.cloud: InstanceStatus(InstanceState.UNKNOWN, error.message)})
            continue
        outage = None
        progress({node.id: _status(node, outlook) for node, outlook in outlooks})
        for _node, outlook in outlooks:
            if isinstance(outlook, Dead):
                raise outlook.error
        if len(nodes) < wanted:
            _check_present(cluster, seen, [node.id for node in nodes], wanted)
        seen = list(nodes)
        behind = [(node, each.reason) for node, each in outlooks if isinstance(each, Waiting)]
        if not behind and len(nodes) >= wanted:
            return
    late = f"Not {goal.value} on {cluster.cloud} after {timeout:.0f} s"
    if outage:
        raise CloudUnreachable(f"{late}. {outage.message}", outage.hint if starting else _BILLING)
    reasons = [f"{cluster.title(node)} is {reason}" for node, reason in behind]
    if starting and behind and (more := cluster.diagnose(behind[0][0])) not in reasons[0]:
        reasons[0] += f", {more}"
    if len(seen) < wanted:
        reasons.append(f"{len(seen)} of {wanted} {cluster.noun}s exist")
    raise WaitTimeout(f"{late}: {'; '.join(reasons)}.", _SLOW if starting else _BILLING)


def _polls(cluster: Primitives[N], timeout: float) -> Iterator[None]:
    """As `waiting.poll`, with gaps that stay short for minutes, if the cloud can afford that."""
    began, gap = time.monotonic(), _FIRST_GAP
    yield
    while (waited := time.monotonic() - began) < timeout:
        crowd = list(_starting.values()).count(cluster.cloud)
        cluster.pause(Pause(gap, crowd, timeout - waited))
        gap = min(gap * 1.5, max(_QUICK_GAP, waited * _LATE_BY), cluster.poll_gap)
        yield


def _status(node: N, outlook: Outlook) -> InstanceStatus:
    return replace(
        node.status, reason=outlook.reason if isinstance(outlook, Waiting) else node.reason
    )


def _check_present(cluster: Primitives[N], seen: list[N], ids: list[str], wanted: int) -> None:
    lost = ", ".join(cluster.title(node) for node in seen if node.id not in ids)
    if lost or not cluster.expects_more:
        which = lost or f"{wanted - len(ids)} of the {cluster.noun}s"
        raise BadHost(
            f"Of {cluster.name}, {which} vanished from {cluster.cloud}.",
            "Check the account's balance, and whether somebody else deleted it.",
        )

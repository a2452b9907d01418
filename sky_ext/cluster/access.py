"""`download` and `ssh`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from sky_ext import errors, names
from sky_ext.cluster import lookup
from sky_ext.cluster.nodes import fleet
from sky_ext.cluster.reach import NodeDown, reach
from sky_ext.events import Notice, Report, ignore
from sky_ext.remote import keys, pipe, ssh_config, transfer
from sky_ext.state import rentals
from sky_ext.state.records import Rental


def download(
    name: str,
    remote: str,
    local: str | os.PathLike[str] = ".",
    *,
    report: Report = ignore,
) -> Path:
    """Copy a path or a pattern's matches from a node, named as for ssh. Returns the copy's path."""
    rental, rank = _find_node(name)
    try:
        nodes = reach(rental, [rank], report)
    except errors.NodeError as error:
        from sky_ext.remote import agentless

        rental = _without_agent(rental, rank, error, report)
        login, key = rental.nodes[rank].login, keys.private_path(rental.name_on_cloud)
        label, proxy = names.label(rank), fleet.proxy(rental)
        return agentless.download(label, login, key, remote, local, report, proxy)
    with nodes:
        return transfer.download(nodes.by_rank[rank], remote, local, report)


def ssh_command(
    name: str, arguments: Sequence[str] = (), *, report: Report = ignore
) -> tuple[list[str], dict[str, str]]:
    """The program and environment that log in to a node."""
    rental, rank = _find_node(name)
    try:
        with reach(rental, [rank], report) as nodes:
            rental = nodes.rental
    except errors.NodeError as error:
        rental = _without_agent(rental, rank, error, report)
    if folder := rental.nodes[rank].login.folder:
        script = '. ~/.sky_ext/memory/env; exec "$0" -IS ~/.sky_ext/agent/main.py shell "$@"'
        return ["sh", "-c", script, sys.executable, *arguments], pipe.local_environment(folder)
    ssh_config.write(rental, fleet.proxy(rental))
    alias = ssh_config.alias(rental.name, rank)
    return ["ssh", "-F", str(ssh_config.path(rental.name_on_cloud)), alias, *arguments], dict(
        os.environ
    )


def ssh_include_line() -> str | None:
    """The line for ~/.ssh/config that makes plain `ssh NAME` work; None if it is there."""
    return None if ssh_config.is_included() else ssh_config.include_line()


def _without_agent(rental: Rental, rank: int, error: errors.NodeError, report: Report) -> Rental:
    """sshd may work although the agent does not, as when a job has removed Python.

    Raises the error unless the node may be running, and a pinned key keeps strangers out.
    """
    rental = rentals.current(rental)
    if isinstance(error, NodeDown) or not (rental.nodes and rental.nodes[rank].login.host_key):
        raise error
    report(Notice(f"{error.message} Trying a plain login.", warning=True))
    return rental


def _find_node(name: str) -> tuple[Rental, int]:
    """A cluster's name means its head, and NAME-worker1 its first worker."""
    if not name.isprintable():
        raise lookup.not_found(name)
    cluster, _, label = name.rpartition("-")
    if rentals.named(name) or not (rental := rentals.named(cluster)):
        return lookup.find(name), 0
    labels = [names.label(rank) for rank in range(rental.num_nodes)]
    if label not in labels:
        hint = f"The nodes of {cluster} are: {', '.join(labels)}."
        raise errors.ClusterNotFound(f"There is no cluster or node named {name!r}.", hint)
    return rental, labels.index(label)

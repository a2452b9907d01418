"""Connects to a cluster that should be up. The cloud is asked only if that fails."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from sky_ext import errors, waiting
from sky_ext.cluster import fleet, lookup, messages, refresh
from sky_ext.cluster.fleet import Fleet
from sky_ext.config import reader
from sky_ext.events import Notice, Report, ignore
from sky_ext.state import rentals
from sky_ext.state.records import Phase, Rental, Status

RECONNECT_SECONDS = 300


class NodeDown(errors.NodeUnreachable):
    """The cloud confirms that the node is gone or not running. Silence alone is never this."""


def reach(rental: Rental, ranks: Sequence[int] | None, report: Report) -> Fleet:
    """Connect to the nodes of these ranks, or to all."""
    if nodes := try_recorded(rental, ranks):
        return nodes
    config, name = reader.load(), rental.name
    with lookup.locked(name, config, report):
        if (rental := rentals.current(rental)).ended and rentals.named(name):
            raise errors.ClusterNotFound(f"Cluster {name!r} was deleted and launched anew.")
        if rental.ended or (seen := refresh.one(rental, config, report)).rental.ended:
            raise lookup.not_found(name)
    rental = seen.rental
    if rental.status not in (Status.UP, Status.DEGRADED) or not rental.meter.running:
        raise not_up(rental)
    with Fleet(rental).closed_on_failure() as nodes:
        if failures := nodes.connect(ranks):
            why = messages.reason(rental) or fleet.describe(failures)
            raise (NodeDown if any(map(seen.is_down, failures)) else errors.NodeUnreachable)(
                f"Cluster {name!r} is {rental.status}: {why}.",
                f"Try again, or run `sky-ext start {name}` to start what is stopped.",
            )
    return nodes


def try_recorded(rental: Rental, ranks: Sequence[int] | None) -> Fleet | None:
    """Connect to the nodes, or return None if they are not where and as the rental says."""
    if rental.phase is Phase.UP:
        with Fleet(rental).closed_on_failure() as nodes:
            if not nodes.connect(ranks) and not nodes.restarted:
                return nodes
        nodes.close()
    return None


def again(nodes: Fleet, report: Report) -> None:
    """Put a new connection to the head in place of the lost ones."""
    name = nodes.rental.name
    report(Notice(f"Lost the connection to {name}; reconnecting."))
    nodes.close()
    for _ in waiting.poll(RECONNECT_SECONDS, 0.5, 15):
        try:
            fresh = reach(nodes.rental, [0], report)
        except NodeDown:
            raise
        except (errors.NodeUnreachable, errors.CloudUnreachable) as error:
            problem = error.message
        else:
            nodes.rental, nodes.by_rank = fresh.rental, fresh.by_rank
            return
    raise errors.NodeUnreachable(
        f"No connection to {name} for {RECONNECT_SECONDS} s. {problem}",
        "`sky-ext status --refresh` shows its state. The command is safe to run again.",
    )


def not_up(rental: Rental) -> errors.ClusterError:
    """Return the error for a cluster that is not up, with the command that helps."""
    verb = {Status.DELETING: "down", Status.INIT: "launch -c"}.get(rental.status, "start")
    why = f": {reason}" if (reason := messages.reason(rental)) else ""
    return errors.ClusterError(
        f"Cluster {rental.name!r} is {rental.status}{why}.", f"Run `sky-ext {verb} {rental.name}`."
    )


class HeadConnection:
    """A connection to a cluster's head that is kept between calls, and made anew once lost."""

    def __init__(
        self,
        name: str,
        refresh_seconds: float,
        asking: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """Ask the cloud where the head is at most every `refresh_seconds`, inside `asking`."""
        self._name, self._refresh_seconds, self._asking = name, refresh_seconds, asking
        self._nodes: Fleet | None = None
        self._refreshed = -math.inf
        self._has_met_workers = False

    @contextmanager
    def nodes(self) -> Iterator[Fleet]:
        """Yield the nodes with the head connected."""
        try:
            self._nodes = self._nodes or self._connect()
            yield self._nodes
        except errors.NodeUnreachable:
            self.close()
            raise

    def adopt(self, nodes: Fleet) -> None:
        """Keep these connections, which the caller has just made."""
        self.close()
        self._nodes, self._has_met_workers, self._refreshed = nodes, True, time.monotonic()

    def cut(self) -> None:
        """Make a call that another thread is waiting in fail at once."""
        if (nodes := self._nodes) and (head := nodes.by_rank.get(0)):
            head.close()

    def close(self) -> None:
        if nodes := self._nodes:
            self._nodes = None
            nodes.close()

    def _connect(self) -> Fleet:
        nodes = Fleet(rental := lookup.find(self._name))
        failures = nodes.connect([0])
        is_doubtful = failures or nodes.restarted or rental.phase is not Phase.UP
        if is_doubtful and time.monotonic() - self._refreshed >= self._refresh_seconds:
            self._refreshed = time.monotonic()
            nodes.close()
            with self._asking():  # It may have stopped, or a restart may have moved it.
                return reach(rental, [0], ignore)
        for failure in failures.values():
            raise failure
        if not self._has_met_workers:  # After an upgrade, this gives them the head's agent.
            self._has_met_workers = True
            with nodes.closed_on_failure():
                nodes.connect()
            nodes.close_workers()
        return nodes

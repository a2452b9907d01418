"""The controller's connection to one head, cut as soon as its cloud says that it is off."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sky_ext import errors
from sky_ext.cluster import reach
from sky_ext.cluster.fleet import Fleet
from sky_ext.cluster.unattended import sight
from sky_ext.cluster.unattended.sight import Sight
from sky_ext.events import ignore
from sky_ext.state import rentals

_SUSPICIOUS_SECONDS = 3.0  # a vanished machine sends no reset, and a timeout takes far longer
_REFRESH_SECONDS = 15.0


class Link:
    def __init__(self, name: str) -> None:
        self._name = name
        self._nodes: Fleet | None = None
        self._has_met_workers = False
        self._busy_since: float | None = None
        self._refreshed = time.monotonic()
        self._ended = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def adopt(self, nodes: Fleet) -> None:
        self.drop()
        nodes.close_workers()
        self._nodes, self._has_met_workers = nodes, True

    @contextmanager
    def nodes(self) -> Iterator[Fleet]:
        """With the head connected."""
        try:
            self._nodes = self._nodes or self._connect()
            self._busy_since = time.monotonic()
            yield self._nodes
        except errors.NodeUnreachable:
            self.drop()
            raise
        finally:
            self._busy_since = None

    def drop(self) -> None:
        if self._nodes:
            self._nodes.close()
        self._nodes = None

    def end(self) -> None:
        self._ended.set()
        self.drop()

    def _connect(self) -> Fleet:
        if not (rental := rentals.cluster(self._name)):
            raise errors.NodeUnreachable("It is gone.")
        nodes = Fleet(rental)
        if not (failures := nodes.connect([0])):
            if not self._has_met_workers:  # after an upgrade, this gives them the head's agent
                self._has_met_workers = True
                with nodes.closed_on_failure():
                    nodes.connect()
                nodes.close_workers()
            return nodes
        if time.monotonic() - self._refreshed < _REFRESH_SECONDS:
            raise failures[0]
        self._refreshed = time.monotonic()
        try:  # a restart may have moved it
            return reach.reach(rental, [0], ignore)
        except errors.SkyExtError as error:
            raise failures[0] from error

    def _watch(self) -> None:
        while not self._ended.wait(1):
            nodes, since = self._nodes, self._busy_since
            if nodes and since and time.monotonic() - since > _SUSPICIOUS_SECONDS:
                head = nodes.by_rank.get(0)
                if head and sight.look(nodes.rental) in (Sight.OFF, Sight.GONE):
                    head.close()

"""Waits for a cloud to say "running", and tells a slow host from a dead one."""

from __future__ import annotations

import importlib
import time
from dataclasses import dataclass, field

from sky_ext import waiting
from sky_ext.cluster.nodes import addresses
from sky_ext.cluster.nodes.connect import Connector, progress_of
from sky_ext.errors import CloudUnreachable, WaitTimeout
from sky_ext.provision.instances import InstanceState, InstanceStatus
from sky_ext.state import rentals


@dataclass
class Starting:
    """While no GPU is billed, each sign of a pull's progress starts the time allowed anew."""

    connector: Connector
    allowed: float  # seconds
    longest_pull: float
    _began: float = field(default_factory=time.monotonic)
    _pull: list[str] = field(default_factory=list)  # the cloud's last words on it
    _unbilled: int = 0  # nodes
    _last_pulling: float = 0.0

    def wait(self) -> None:
        connector, nodes = self.connector, self.connector.nodes
        rental, first_deadline = nodes.rental, connector.deadline
        where = (rental.offer.region, rental.name_on_cloud, InstanceState.RUNNING)
        if not rental.own_machines:
            importlib.import_module("sky_ext.remote.ssh")  # slow, and the nodes boot meanwhile
        while True:
            try:
                connector.cloud.api.wait_instances(
                    *where, rental.provider_config, connector.time_left, self._progress
                )
                break
            except WaitTimeout as error:
                if connector.deadline == first_deadline:
                    raise
                if time.monotonic() >= connector.deadline:
                    raise self._too_slow(error) from error
        self._meter(0)
        if self._last_pulling:  # the time that was not billed is not held against the login
            connector.deadline = max(connector.deadline, self._last_pulling + self.allowed)
        self._locate()

    def _progress(self, statuses: dict[str, InstanceStatus]) -> None:
        progress_of(self.connector.report)(statuses)
        if any(status.state is InstanceState.UNKNOWN for status in statuses.values()):
            return
        pulls = [status.reason for status in statuses.values() if status.unbilled_pull]
        self._meter(len(pulls))
        if len(pulls) == self.connector.nodes.rental.num_nodes:
            self._last_pulling = now = time.monotonic()
            if self._pull and pulls != self._pull:
                renewed = min(now + self.allowed, self._began + self.longest_pull)
                self.connector.deadline = max(self.connector.deadline, renewed)
            self._pull = pulls

    def _meter(self, unbilled: int) -> None:
        if unbilled != self._unbilled:
            rental, self._unbilled = self.connector.nodes.rental, unbilled
            rate = rental.running_cost - unbilled * rental.offer.price
            # From the create on, if this is the first that we hear.
            since = rental.up_since if unbilled and not self._pull else None
            meter = rental.meter.changed(max(rate, 0.0), True, since)
            self.connector.nodes.rental = rentals.metered(rental, meter)

    def _too_slow(self, error: WaitTimeout) -> WaitTimeout:
        if not self._unbilled:
            return error
        took = time.monotonic() - self._began
        how, key = "was still not over", "pull_timeout"
        if took < self.longest_pull:
            how, key = f"had shown no progress for {self.allowed:.0f} s", "provision_timeout"
        return WaitTimeout(
            f"After {took:.0f} s on {self.connector.cloud.title}, the image pull {how}: "
            f"{self._pull[0].rstrip('.')}.",
            f"Use a smaller image, or raise {key} in config.yaml.",
        )

    def _locate(self) -> None:
        connector, nodes = self.connector, self.connector.nodes
        for _ in waiting.poll(connector.time_left):
            try:
                nodes.rental = addresses.update(nodes.rental, connector.cloud)
                return
            except CloudUnreachable as error:  # the machines run, so it is worth waiting out
                outage = error
        raise outage

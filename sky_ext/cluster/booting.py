"""From a cloud's "running" to an agent that answers on every node."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from sky_ext import names, parallel, waiting
from sky_ext.cluster import addresses, fleet, stored
from sky_ext.cluster.fleet import Fleet
from sky_ext.cluster.nodes import container
from sky_ext.errors import BadHost, CloudError, CloudUnreachable, InvalidRequest, WaitTimeout
from sky_ext.events import NodeProgress, Report, Step
from sky_ext.planner import existing
from sky_ext.provision.boot import FAILED_MARK
from sky_ext.provision.contract import Progress
from sky_ext.provision.instances import InstanceState, InstanceStatus
from sky_ext.provision.registry import Cloud
from sky_ext.remote import keys
from sky_ext.remote.connection import BootFailed
from sky_ext.state.records import Record
from sky_ext.task.model import RegistryLogin

_FIRST_CHECK_SECONDS = 2.0
_LONGEST_CHECK_SECONDS = 20.0


def progress_of(report: Report) -> Progress:
    def progress(statuses: dict[str, InstanceStatus]) -> None:
        for index, status in enumerate(statuses.values()):
            label = names.label(index if status.rank is None else status.rank)
            report(NodeProgress(label, status.reason or status.state.value))

    return progress


@dataclass
class Boot:
    record: Record
    cloud: Cloud
    deadline: float  # on the monotonic clock
    report: Report

    @property
    def time_left(self) -> float:
        return max(1.0, self.deadline - time.monotonic())

    def connect(self, nodes: Fleet, vms: Fleet, login: RegistryLogin | None) -> None:
        """Fill `nodes`, and `vms` too where the task's image runs inside them."""
        self.report(Step("Connecting"))
        if not container.is_needed(existing.request_from_json(self.record.request), self.cloud):
            self._wait(nodes, False, self._cloud_console)
            return
        self._wait(vms, True, self._cloud_console)
        self.report(Step(f"Starting {self.record.request['docker_image']}"))
        key = keys.public(self.record.name_on_cloud)
        image, offer = self.record.request["docker_image"], stored.offer_of(self.record)
        parallel.map_all(
            lambda vm: container.start(vm, image, offer, key, login, self.time_left), vms.agents
        )
        self._wait(nodes, False, lambda rank: container.console(vms.by_rank[rank]))

    def _wait(self, nodes: Fleet, vms: bool, console: Callable[[int], str]) -> None:
        gap = _FIRST_CHECK_SECONDS
        next_check = time.monotonic() + gap
        for _ in waiting.poll(self.time_left, 0.05, 1.0):
            try:
                failures = nodes.connect(vms=vms)
            except BootFailed as failure:
                raise _cannot_boot(failure.message) from failure
            for rank in range(self.record.num_nodes):
                text = "waiting for SSH" if rank in failures else "connected"
                self.report(NodeProgress(names.label(rank), text))
            if not failures:
                return
            if time.monotonic() > next_check:
                self._check(next(iter(failures)), console)
                gap = min(gap * 1.5, _LONGEST_CHECK_SECONDS)
                next_check = time.monotonic() + gap
        raise WaitTimeout(
            f"{self.cloud.title} says that the machine runs, but {fleet.describe(failures)}.",
            "Check your network's firewall, or raise provision_timeout in config.yaml.",
        )

    def _check(self, rank: int, console: Callable[[int], str]) -> None:
        """End the wait early if it cannot succeed, and follow an address that has moved."""
        record = self.record
        with suppress(CloudUnreachable):  # SSH may still come up
            statuses = self.cloud.api.query_instances(record.name_on_cloud, record.provider_config)
            for status in statuses.values():
                if status.state not in (InstanceState.RUNNING, InstanceState.PENDING):
                    raise BadHost(f"A node went down while it booted: {status.reason}.")
            addresses.update(record, self.cloud)
        # A console also holds earlier boots.
        latest = console(rank).rpartition("sky-ext: ready")[2]
        if FAILED_MARK in latest:
            raise _cannot_boot(latest.rpartition(FAILED_MARK)[2].partition("\n")[0])

    def _cloud_console(self, rank: int) -> str:
        if self.cloud.has("read_console"):
            with suppress(CloudError):
                instance_id = self.record.nodes[rank].instance_id
                return self.cloud.optional.read_console(instance_id, self.record.provider_config)
        return ""


def _cannot_boot(reason: str) -> InvalidRequest:
    return InvalidRequest(
        f"The node cannot be set up: {reason.strip().rstrip('.')}.",
        "Use an image that runs as root and has sshd and Python 3.8+, or apt, dnf or apk.",
    )

"""From a cloud's "running" to an agent that answers on every node."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from sky_ext import names, parallel, waiting
from sky_ext.cluster.nodes import addresses, container, fleet
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.errors import BadHost, CloudError, CloudUnreachable, InvalidRequest, WaitTimeout
from sky_ext.events import NodeProgress, Report, Step
from sky_ext.provision.boot import FAILED_MARK, HOST_FAULT
from sky_ext.provision.contract import Progress
from sky_ext.provision.instances import InstanceState, InstanceStatus
from sky_ext.provision.registry import Cloud
from sky_ext.remote import keys
from sky_ext.remote.connection import BootFailed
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
class Connector:
    nodes: Fleet
    cloud: Cloud
    deadline: float  # on the monotonic clock
    report: Report

    @property
    def time_left(self) -> float:
        return max(1.0, self.deadline - time.monotonic())

    def connect(self, login: RegistryLogin | None) -> None:
        """On VMs that are to run the task's image, that is started first."""
        rental, vms = self.nodes.rental, self.nodes.vms
        self.report(Step("Connecting"))
        wrapped = container.is_needed(rental.request, self.cloud)
        self._wait(wrapped, self._cloud_console)
        if wrapped and (image := rental.request.docker_image):
            self.report(Step(f"Starting {image}"))
            key = keys.public(rental.name_on_cloud)
            parallel.map_all(
                lambda vm: container.start(vm, image, rental.offer, key, login, self.time_left),
                vms.values(),
            )
            self._wait(False, lambda rank: container.console(vms[rank]))

    def _wait(self, vms: bool, console: Callable[[int], str]) -> None:
        gap = _FIRST_CHECK_SECONDS
        next_check = time.monotonic() + gap
        for _ in waiting.poll(self.time_left, 0.05, 1.0):
            try:
                failures = self.nodes.connect(vms=vms)
            except BootFailed as failure:
                raise _cannot_boot(failure.message) from failure
            for rank in range(self.nodes.rental.num_nodes):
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
        rental = self.nodes.rental
        with suppress(CloudUnreachable):  # SSH may still come up
            statuses = self.cloud.api.query_instances(rental.name_on_cloud, rental.provider_config)
            for status in statuses.values():
                if status.state not in (InstanceState.RUNNING, InstanceState.PENDING):
                    raise BadHost(f"A node went down while it booted: {status.reason}.")
            self.nodes.rental = addresses.update(rental, self.cloud)
        # A console also holds earlier boots.
        latest = console(rank).rpartition("sky-ext: ready")[2]
        if FAILED_MARK in latest:
            raise _cannot_boot(latest.rpartition(FAILED_MARK)[2].partition("\n")[0])

    def _cloud_console(self, rank: int) -> str:
        rental = self.nodes.rental
        if self.cloud.has("read_console"):
            with suppress(CloudError):
                instance_id = rental.nodes[rank].instance_id
                return self.cloud.optional.read_console(instance_id, rental.provider_config)
        return ""


def _cannot_boot(said: str) -> CloudError:
    _, of_host, reason = said.rpartition(FAILED_MARK)[2].strip().rpartition(HOST_FAULT)
    message = f"The node cannot be set up: {reason.rstrip('.')}."
    if of_host:
        return BadHost(message, "An image that has sshd and python3 needs no package mirror.")
    hint = "Use an image that runs as root and has sshd and Python 3.8+, or apt, dnf or apk."
    return InvalidRequest(message, hint)

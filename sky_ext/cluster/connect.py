"""Takes new machines from created to usable: running, connected, and as the offer promised."""

from __future__ import annotations

import importlib
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from sky_ext import names, parallel, waiting
from sky_ext.cluster import container, fleet, traffic
from sky_ext.cluster.fleet import Fleet, ask_addresses, record_addresses, update_addresses
from sky_ext.config import Config
from sky_ext.errors import (
    BadHost,
    CloudError,
    CloudUnreachable,
    FallsShort,
    InvalidRequest,
    NoLogin,
    WaitTimeout,
)
from sky_ext.events import NodeProgress, Notice, Report, Step
from sky_ext.offers import TrafficPrice
from sky_ext.planner import verification
from sky_ext.planner.plans import Choice
from sky_ext.planner.verification import NodeFacts
from sky_ext.provision import registry
from sky_ext.provision.boot import FAILED_MARK, HOST_FAULT
from sky_ext.provision.contract import Progress
from sky_ext.provision.instances import ClusterInfo, InstanceState, InstanceStatus
from sky_ext.provision.registry import Cloud
from sky_ext.remote import ssh_files
from sky_ext.remote.connection import BootFailed
from sky_ext.state import rentals
from sky_ext.task.spec import RegistryLogin

_FIRST_CHECK_SECONDS = 2.0
_LONGEST_CHECK_SECONDS = 20.0
# These bound the wait for a login. A container's sshd may take 90 s, and a VM has yet to boot.
_CONTAINER_SILENCE, _VM_SILENCE = 120.0, 300.0


@dataclass
class StartWatcher:
    """Waits for a cloud to say "running", and tells a slow host from a dead one.

    While the image is pulled and no GPU is billed, only `longest_pull` applies. What a cloud says
    of a pull is no sign of its progress: a healthy one may say the same for ten minutes.
    """

    connector: Connector
    allowed: float  # This and the next are in seconds.
    longest_pull: float
    _began: float = field(default_factory=time.monotonic)
    _unbilled_nodes: int = 0
    _last_pulling: float = 0.0

    def wait(self) -> None:
        """Wait until all nodes run, and record their addresses."""
        connector, nodes = self.connector, self.connector.nodes
        rental = nodes.rental
        where = (rental.offer.region, rental.name_on_cloud, InstanceState.RUNNING)
        if not rental.is_free:
            importlib.import_module("paramiko")  # The import is slow, and the nodes boot meanwhile.
        while True:
            deadline = connector.deadline  # A pull moves it on.
            try:
                connector.cloud.api.wait_instances(
                    *where, rental.provider_config, connector.time_left, self._progress
                )
                break
            except WaitTimeout:
                is_overdue = self._last_pulling - self._began >= self.longest_pull
                was_extended = connector.deadline > max(deadline, time.monotonic())
                if is_overdue or not was_extended:
                    raise
        self._meter(0)
        if nodes.rental.limits.any and not rental.claimed:  # The pull may have been a larger one.
            (nodes.rental,) = traffic.read_bills([nodes.rental], connector.cloud)
        self._locate()

    def _progress(self, statuses: dict[str, InstanceStatus]) -> None:
        """Report the nodes' states, check their traffic prices, and follow an unbilled pull."""
        connector, nodes = self.connector, self.connector.nodes
        progress_of(connector.report)(statuses)
        if any(status.state is InstanceState.UNKNOWN for status in statuses.values()):
            return
        pulls = [status.reason for status in statuses.values() if status.unbilled_pull]
        self._meter(len(pulls))
        now = time.monotonic()
        if not nodes.rental.claimed:
            if pulls:
                nodes.rental = traffic.record_pull(nodes.rental, connector.cloud, now - self._began)
            for status in statuses.values():
                _check_traffic_prices(nodes.rental.offer.traffic, status.traffic)
        if len(pulls) == nodes.rental.num_nodes:
            self._last_pulling, connector.deadline = now, now + self.allowed
            if now - self._began >= self.longest_pull:
                raise WaitTimeout(
                    f"After {now - self._began:.0f} s on {connector.cloud.title}, the image pull "
                    f"was still not over: {pulls[0].rstrip('.')}.",
                    "Use a smaller image, or raise pull_timeout in config.yaml.",
                )

    def _meter(self, unbilled: int) -> None:
        """Leave the nodes that pull their image unbilled out of the rental's rate."""
        if unbilled != self._unbilled_nodes:
            rental, self._unbilled_nodes = self.connector.nodes.rental, unbilled
            rate = rental.running_cost - unbilled * rental.offer.price
            # If this is the first that we hear, the pull has been unbilled since the create.
            since = rental.up_since if unbilled and not self._last_pulling else None
            meter = rental.meter.changed(max(rate, 0.0), True, since)
            self.connector.nodes.rental = rentals.metered(rental, meter)

    def _locate(self) -> None:
        """Record the nodes' addresses, waiting out an outage of the cloud."""
        connector, nodes = self.connector, self.connector.nodes
        for _ in waiting.poll(connector.time_left):
            try:
                nodes.rental = update_addresses(nodes.rental, connector.cloud)
                return
            # The machines run, so the outage is worth waiting out.
            except CloudUnreachable as error:
                outage = error
        raise outage


def _check_traffic_prices(quoted: TrafficPrice | None, billed: TrafficPrice | None) -> None:
    """Raise if a node's traffic costs more than was approved, before its pull has cost much."""
    if quoted and billed:
        pairs = ((billed.per_gb_in, quoted.per_gb_in), (billed.per_gb_out, quoted.per_gb_out))
        for price, quote in pairs:
            if price > quote * verification.RATE_FACTOR:
                raise FallsShort(
                    f"The machine bills its traffic at ${price:.4f}/GB, not the quoted "
                    f"${quote:.4f}/GB."
                )


def progress_of(report: Report) -> Progress:
    """Return the callback that reports a cloud's node states as events."""

    def progress(statuses: dict[str, InstanceStatus]) -> None:
        for index, status in enumerate(statuses.values()):
            label = names.label(index if status.rank is None else status.rank)
            report(NodeProgress(label, status.reason or status.state.value))

    return progress


@dataclass
class Connector:
    """Waits until an agent answers on every running node."""

    nodes: Fleet
    cloud: Cloud
    deadline: float  # It is on the monotonic clock.
    ssh_timeout: float | None
    report: Report

    @property
    def time_left(self) -> float:
        return max(1.0, self.deadline - time.monotonic())

    def connect(self, login: RegistryLogin | None) -> None:
        """Connect to every node. On VMs that are to run the task's image, start that first."""
        rental, vms = self.nodes.rental, self.nodes.vms
        self.report(Step("Connecting"))
        wrapped = container.is_needed(rental.request, self.cloud)
        self._wait(wrapped, None)
        if wrapped and (image := rental.request.docker_image):
            self.report(Step(f"Starting {image}"))
            key = ssh_files.public_key(rental.name_on_cloud)
            parallel.map_all(
                lambda vm: container.start(vm, image, rental.offer, key, login, self.time_left),
                vms.values(),
            )
            self._wait(False, lambda rank: container.console(vms[rank]))

    def _wait(self, vms: bool, console: Callable[[int], str] | None) -> None:
        """Try to connect until all nodes answer, and ask the cloud about them now and then.

        `console` reads a container's console, which is quick. The cloud's own takes seconds.
        """
        began, gap, installing = time.monotonic(), _FIRST_CHECK_SECONDS, False
        next_check, check = began + gap, None
        for _ in waiting.poll(self.time_left, 0.05, 0.5):
            try:
                failures = self.nodes.connect(vms=vms)
            except BootFailed as failure:
                raise _cannot_boot(failure.message) from failure
            for rank in range(self.nodes.rental.num_nodes):
                what = "its agent" if self.nodes.rental.nodes[rank].login.route else "SSH"
                text = f"waiting for {what}" if rank in failures else "connected"
                self.report(NodeProgress(names.label(rank), text))
            if not failures:
                return
            first = next(iter(failures))
            if check and check.done():
                info, said = check.result()
                installing = _is_installing(console(first) if console else said)
                if info:  # An address may have moved.
                    self.nodes.rental = record_addresses(self.nodes.rental, self.cloud, info)
                gap = waiting.next_gap(gap, _LONGEST_CHECK_SECONDS)
                next_check, check = time.monotonic() + gap, None
            elif not check and time.monotonic() > next_check:
                check = parallel.Started(partial(self._ask_cloud, None if console else first))
            silent = not (installing or self._logged_in(first, vms))
            if silent and time.monotonic() - began > self._silence_allowed:
                break
        waited = time.monotonic() - began
        key = "ssh_timeout" if waited > self._silence_allowed and silent else "provision_timeout"
        raise (NoLogin if silent else WaitTimeout)(
            f"{self.cloud.title} says that the machine runs, but after {waited:.0f} s "
            f"{fleet.describe(failures)}.",
            f"Check your network's firewall, or raise {key} in config.yaml.",
        )

    @property
    def _silence_allowed(self) -> float:
        """Return how long a running machine may give no sign of life before it is given up."""
        rental = self.nodes.rental
        if rental.claimed or rental.is_free:  # No other machine can take its place.
            return math.inf
        quick = self.cloud.traits.runs_image and self.cloud.has("read_console")
        return self.ssh_timeout or (_CONTAINER_SILENCE if quick else _VM_SILENCE)

    def _logged_in(self, rank: int, vms: bool) -> bool:
        node = self.nodes.rental.nodes[rank]
        login = node.vm if vms and node.vm else node.login
        return bool(login.host_key or login.route)

    def _ask_cloud(self, rank: int | None) -> tuple[ClusterInfo | None, str]:
        """Return the addresses and that node's console. Raise if the wait cannot succeed."""
        rental, info = self.nodes.rental, None
        with suppress(CloudUnreachable):  # SSH may still come up.
            statuses = self.cloud.api.query_instances(rental.name_on_cloud, rental.provider_config)
            for status in statuses.values():
                if status.state not in (InstanceState.RUNNING, InstanceState.PENDING):
                    raise BadHost(f"A node went down while it booted: {status.reason}.")
            info = ask_addresses(rental, self.cloud)
        return info, "" if rank is None else self._cloud_console(rank)

    def _cloud_console(self, rank: int) -> str:
        rental = self.nodes.rental
        if self.cloud.has("read_console"):
            with suppress(CloudError):
                instance_id = rental.nodes[rank].instance_id
                return self.cloud.optional.read_console(instance_id, rental.provider_config)
        return ""


def _is_installing(console: str) -> bool:
    """Return whether the boot script is installing what SSH needs. Raise if it has given up."""
    latest = console.rpartition("sky-ext: ready")[2]  # A console also holds earlier boots.
    if FAILED_MARK in latest:
        raise _cannot_boot(latest.rpartition(FAILED_MARK)[2].partition("\n")[0])
    return "sky-ext: installing" in latest


def _cannot_boot(said: str) -> CloudError:
    """Return the error for a failed boot script, which blames the host or the image."""
    _, of_host, reason = said.rpartition(FAILED_MARK)[2].strip().rpartition(HOST_FAULT)
    message = f"The node cannot be set up: {reason.rstrip('.')}."
    if of_host:
        return BadHost(message, "An image that has sshd and python3 needs no package mirror.")
    hint = "Use an image that runs as root and has sshd and Python 3.8+, or apt, dnf or apk."
    return InvalidRequest(message, hint)


def verify(nodes: Fleet, timeout: float, report: Report) -> None:
    """Check the connected machines against the offer that was approved.

    A cluster that may hold data is never rejected: it only waits for a late GPU driver.
    """
    rental = nodes.rental
    if rental.offer.is_checked or (rental.claimed and not rental.offer.late_driver):
        return
    choice = Choice(rental.offer, rental.request)
    if rental.is_free:
        choice = replace(choice, traits=registry.load(rental.offer.cloud, Config()).traits)
    if not choice.traits.states_hardware:
        return
    report(Step("Checking the machines against the offer"))

    def probe(rank: int) -> NodeFacts:
        for _ in waiting.poll(timeout, 1.0, 10.0):
            done = nodes.by_rank[rank].call("run", script=verification.PROBE, env={}, timeout=120)
            facts = verification.read_facts(done["output"])
            if not verification.driver_is_late(choice, facts):
                break
            report(NodeProgress(names.label(rank), "waiting for the GPU driver"))
        return facts

    def check(rank: int) -> list[str]:
        facts = probe(rank)
        if found := verification.shortfalls(choice, facts, rental.nodes[rank].hourly_cost):
            text = "; ".join(each.rstrip(".") for each in found)
            problem = f"The {names.label(rank)} node falls short: {text}."
            if not rental.claimed:
                raise FallsShort(problem)
            return [problem]
        return verification.warnings(choice, facts)

    warnings = parallel.map_all(check, nodes.by_rank)
    for text in dict.fromkeys(text for each in warnings for text in each):
        report(Notice(text, warning=True))

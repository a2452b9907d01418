"""The machines in config.yaml: which answer, which are free, and which hold a cluster."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from sky_ext import home
from sky_ext.errors import CloudError, CredentialsMissing, OfferUnavailable, Unsupported
from sky_ext.provision.instances import Account, CloudCluster
from sky_ext.provision.offers import Offer, OfferRequest
from sky_ext_ssh.client import ADDRESS, Report, Ssh


@dataclass(frozen=True)
class Settings:
    hosts: tuple[str, ...] = ()  # [USER@]HOST[:PORT], where HOST may be an alias of ssh's
    ssh_config: str | None = None  # a file that ssh reads in place of ~/.ssh/config

    def __post_init__(self) -> None:
        for host in self.hosts:
            if not ADDRESS.fullmatch(host):
                raise ValueError(f"hosts takes addresses like USER@HOST:PORT, not {host!r}")
            if self.hosts.count(host) > 1:
                raise ValueError(f"hosts lists {host} twice")


def get_account(settings: Settings) -> str:
    """Always the same, since each cluster's record names its own hosts."""
    return "your machines"


def check_credentials(settings: Settings) -> Account:
    reports, failures = _survey(settings)
    notes = [f"{report.host} is {_use(report)}." for report in reports]
    notes += [f"{failure.message} {failure.hint}" for failure in failures]
    return Account(get_account(settings), "your own ssh logins", notes=tuple(notes))


def list_offers(request: OfferRequest, settings: Settings) -> list[Offer]:
    """The free machines, taken in the order of the list."""
    size = request.num_nodes
    if 0 < len(settings.hosts) < size:
        raise Unsupported(f"The task needs {size} machines; ssh.hosts lists {len(settings.hosts)}.")
    reports, failures = _survey(settings)
    free = [report for report in reports if not report.cluster]
    skipped = [failure.message for failure in failures]
    if len(free) < size:
        busy = [f"{report.host} is {_use(report)}." for report in reports if report.cluster]
        counts = f"The task needs {size} of your machines, and can have {len(free)}."
        raise OfferUnavailable(" ".join([counts, *busy, *skipped]))
    starts = range(0, len(free) - size + 1, size)
    return [_offer(free[start : start + size], skipped) for start in starts]


def list_clusters(settings: Settings) -> list[CloudCluster]:
    reports, failures = Ssh(settings.ssh_config).call_all(_hosts(settings), "look")
    if failures:  # a machine that does not answer may hold a node
        raise failures[0]
    clusters: dict[str, list[Report]] = defaultdict(list)
    for report in reports:
        if report.cluster:
            clusters[report.cluster].append(report)
    return [
        CloudCluster(
            name,
            "",
            {"hosts": [node.host for node in nodes], "ssh_config": settings.ssh_config},
            {node.host: node.status for node in nodes},
        )
        for name, nodes in clusters.items()
    ]


def _hosts(settings: Settings) -> tuple[str, ...]:
    if not settings.hosts:
        raise CredentialsMissing(
            "No machines are listed.",
            f"Add `ssh: {{hosts: [USER@HOST, ...]}}` to {home.path() / 'config.yaml'}.",
        )
    return settings.hosts


def _survey(settings: Settings) -> tuple[list[Report], list[CloudError]]:
    """The machines that can be nodes, and why the others cannot. Raises if none can."""
    ssh, direct, failures = Ssh(settings.ssh_config), [], []
    for host in _hosts(settings):
        try:
            ssh.resolve(host)
            direct.append(host)
        except CloudError as error:
            failures.append(error)
    reports, silent = ssh.call_all(direct, "look")
    failures += silent
    if not reports:
        raise type(failures[0])(" ".join(each.message for each in failures), failures[0].hint)
    return reports, failures


def _use(report: Report) -> str:
    return f"in use by {report.cluster}" if report.cluster else "free"


def _offer(group: list[Report], skipped: list[str]) -> Offer:
    hosts = [report.host for report in group]
    note = f"The task runs on {', '.join(hosts)}, as your user there. It is not sandboxed."
    return Offer(
        cloud="ssh",
        instance_type="your-machine",
        region="",
        price=0.0,
        cpus=min(report.cpus for report in group),
        memory_gb=min(report.memory_gb for report in group),
        disk_gb=min(report.disk_gb for report in group),
        host="+".join(hosts),
        notes=(note, *skipped),
        details={"hosts": hosts},
    )

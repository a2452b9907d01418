"""The machines in config.yaml: which of them let you in, and which hold a cluster."""

from dataclasses import dataclass

from sky_ext import home, parallel
from sky_ext.errors import CloudError, CredentialsMissing
from sky_ext.provision import kit
from sky_ext.provision.instances import Account, CloudCluster
from sky_ext_ssh.api import ADDRESS, Report, Ssh


@dataclass(frozen=True)
class Settings:
    """The `ssh` section of config.yaml."""

    hosts: tuple[str, ...] = ()  # [USER@]HOST[:PORT], where HOST may be an alias of ssh's
    ssh_config: str | None = None  # a file that ssh reads in place of ~/.ssh/config

    def __post_init__(self) -> None:
        for host in self.hosts:
            if not ADDRESS.fullmatch(host):
                raise ValueError(f"hosts takes addresses like USER@HOST:PORT, not {host!r}")
            if self.hosts.count(host) > 1:
                raise ValueError(f"hosts lists {host} twice")


def get_account(settings: Settings) -> str:
    """Return a constant, since each cluster's record names its own hosts."""
    return "your machines"


def check_credentials(settings: Settings) -> Account:
    reports, failures = survey(settings)
    notes = [report.use for report in reports]
    notes += [f"{failure.message} {failure.hint}" for failure in failures]
    return Account(get_account(settings), "your own ssh logins", notes=tuple(notes))


def list_clusters(settings: Settings) -> list[CloudCluster]:
    held = [node for node in Ssh(settings.ssh_config).look(_hosts(settings)) if node.cluster]
    return [
        CloudCluster(
            name,
            "",
            {"hosts": [node.id for node in nodes], "ssh_config": settings.ssh_config},
            kit.statuses(nodes),
        )
        for name, nodes in kit.by_cluster(held).items()
    ]


def survey(settings: Settings) -> tuple[list[Report], list[CloudError]]:
    """Return the machines that can be nodes, and why the others cannot. Raise if none can."""
    ssh = Ssh(settings.ssh_config)

    def look(host: str) -> Report | CloudError:
        try:
            ssh.resolve(host)
            return ssh.call(host, "look")
        except CloudError as error:
            return error

    outcomes = parallel.map_all(look, _hosts(settings))
    reports = [each for each in outcomes if isinstance(each, Report)]
    failures = [each for each in outcomes if isinstance(each, CloudError)]
    if not reports:
        raise type(failures[0])(" ".join(each.message for each in failures), failures[0].hint)
    return reports, failures


def _hosts(settings: Settings) -> tuple[str, ...]:
    if not settings.hosts:
        raise CredentialsMissing(
            "No machines are listed.",
            f"Add `ssh: {{hosts: [USER@HOST, ...]}}` to {home.path() / 'config.yaml'}.",
        )
    return settings.hosts

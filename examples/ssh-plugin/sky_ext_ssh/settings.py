"""The `ssh` section of config.yaml."""

from dataclasses import dataclass

from sky_ext_ssh.api import ADDRESS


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

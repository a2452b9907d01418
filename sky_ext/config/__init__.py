"""The optional settings in config.yaml."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sky_ext import home
from sky_ext.task.spec import Limits


@dataclass(frozen=True)
class Config:
    """Times are in seconds."""

    owner_id: str | None = None
    allowed_clouds: tuple[str, ...] | None = None
    limits: Limits = field(default_factory=Limits)  # autostop, max_cost, max_duration, gpu_idle
    provision_timeout: float = 900
    pull_timeout: float = 2400  # the longest that a pull may go on while the GPU is not billed
    ssh_timeout: float | None = None  # from "running" to a login; the default is by kind of machine
    race: int | None = None  # these two count for a task that sets neither
    race_after: float | None = None
    plan_timeout: float = 5  # how long a plan waits for the other clouds once one has offers
    boot_guard: float | None = None  # default: five minutes past provision_timeout
    grace_period: float = 60  # from SIGTERM to SIGKILL when a hard limit is reached
    bucket_sync_interval: float = 60
    rclone_url: str | None = None  # these two replace the release that the agent pins
    rclone_sha256: str | None = None
    caddy_url: str | None = None  # and these two, the one that gateways run
    caddy_sha256: str | None = None
    acme_url: str | None = None  # the directory from which a rented gateway gets certificates
    acme_ca_file: str | None = None  # by which the gateway trusts that directory
    ssh_proxy_command: str | None = None  # for the clouds that have none of their own
    cloud_proxies: Mapping[str, str | Mapping[str, str | None]] = field(default_factory=dict)
    results_wait: float = 120  # how long a node at its limit waits for results to be fetched
    notify: str | None = field(default=None, repr=False)  # a webhook's URL, which is a secret
    clouds: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # a section per cloud
    notices: tuple[str, ...] = ()  # about the file, such as a key that it gives twice
    lenient: bool = False  # a cloud's bad setting is left out, and not refused
    save_timeout: float = 120  # for all saving at a hard limit, past the grace period

    def without_limits(self) -> Config:
        """For the machines that the controller keeps, whose limits it sets itself."""
        return replace(self, limits=Limits())

    def proxy(self, cloud: str, region: str) -> str | None:
        """The `ssh_proxy_command` for nodes in this place."""
        found = self.cloud_proxies.get(cloud, self.ssh_proxy_command)
        return found.get(region.lower()) if isinstance(found, Mapping) else found

    def proxied_regions(self, cloud: str) -> list[str]:
        """The only regions to rent in, if the cloud's proxy commands are given by region."""
        found = self.cloud_proxies.get(cloud)
        return list(found) if isinstance(found, Mapping) else []

    @property
    def guard_seconds(self) -> float:
        return self.provision_timeout + 300 if self.boot_guard is None else self.boot_guard

    @property
    def owner(self) -> str:
        """Eight hex digits, as names on a cloud need."""
        if self.owner_id is None:
            return home.default_owner_id()
        import hashlib

        digits = len(self.owner_id) == 8 and not self.owner_id.strip("0123456789abcdef")
        return self.owner_id if digits else hashlib.sha256(self.owner_id.encode()).hexdigest()[:8]

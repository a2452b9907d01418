"""What a task's `service` section says. Times are in seconds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

_HOUR = 3600


@dataclass(frozen=True)
class Probe:
    """Its texts keep their `$VAR`, since a value may be a secret."""

    path: str = "/"
    initial_delay: float = 1200  # from the start of `run` to the first success
    timeout: float = 15
    interval: float = 10
    failure_seconds: float = 180  # of unbroken failure, after which a replica is replaced
    body: str | None = None  # JSON, which makes it a POST
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Scaling:
    least: int = 1
    most: int = 1
    rate: float | None = None  # requests a second that one replica should take
    in_flight: float | None = None  # requests at once that one replica should take
    window: float = 60  # over which the rate is averaged
    upscale_delay: float = 300
    downscale_delay: float = 1200
    spare: int = 0
    on_demand: int = 0  # replicas that are never spot
    covers_spot: bool = False  # an on-demand replica stands in for a spot one that cannot be had
    spreads_spot: bool = False
    max_hourly_cost: float | None = None  # for all replicas together


@dataclass(frozen=True)
class Routing:
    auth: Literal["token", "none", "passthrough"] = "token"
    round_robin: bool = False
    sticky: bool = False
    stream_timeout: float | None = None  # the longest silence from a replica
    hold: float | None = None  # how long a request waits for a replica, if not `start_seconds`
    drain: float = _HOUR  # how long a replica that is to go may finish its requests
    tls: tuple[Path, Path] | None = None  # the certificate and its key


@dataclass(frozen=True)
class ServiceSpec:
    port: int | None = None
    probe: Probe = field(default_factory=Probe)
    scaling: Scaling = field(default_factory=Scaling)
    routing: Routing = field(default_factory=Routing)
    silence: float = 900  # from its gateway, after which a replica deletes itself
    min_ready: float = 30

    @property
    def trial_seconds(self) -> float:
        """How long a replica must stay ready to prove its version. It spans a second probe."""
        return max(self.min_ready, self.probe.interval)

    @property
    def start_seconds(self) -> float:
        """At least the time that a replica may take for its machine, its setup and its server."""
        delay = self.probe.initial_delay
        return max(4 * _HOUR, _HOUR + max(2 * _HOUR, delay) + delay)

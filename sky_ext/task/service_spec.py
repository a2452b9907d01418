"""What a task's `service` section says. Times are in seconds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal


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
    stream_timeout: float = 120  # the longest silence from a replica
    hold: float = 600  # how long a request waits for a replica
    drain: float = 300  # how long a replica that is to go may finish its requests
    tls: tuple[Path, Path] | None = None  # the certificate and its key


@dataclass(frozen=True)
class ServiceSpec:
    port: int | None = None
    probe: Probe = field(default_factory=Probe)
    scaling: Scaling = field(default_factory=Scaling)
    routing: Routing = field(default_factory=Routing)
    silence: float = 900  # from its gateway, after which a replica deletes itself

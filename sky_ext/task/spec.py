"""What a task is made of. model.py exports these, and the reader builds them.

What a task's `service` section says. Times are in seconds.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

DEFAULT_DISK_GB = 100
NOTIFY_SECRET = "SKY_EXT_NOTIFY"  # the name of the webhook's URL among a task's secrets


@dataclass(frozen=True)
class Amount:
    """`8` is exactly 8; `8+` is 8 or more."""

    value: float
    at_least: bool = False

    def __str__(self) -> str:
        return f"{self.value:g}{'+' if self.at_least else ''}"


@dataclass(frozen=True)
class Accelerator:
    """GPUs per node: by name as the user typed it, or by memory and optionally vendor."""

    name: str | None = None
    count: float = 1
    memory_gb: Amount | None = None
    vendor: str | None = None

    def __str__(self) -> str:
        memory = self.memory_gb
        by_memory = f"{memory.value:g}GB{'+' if memory.at_least else ''}" if memory else None
        return ":".join(filter(None, (self.vendor, self.name or by_memory, f"{self.count:g}")))


@dataclass(frozen=True)
class Resources:
    """One acceptable kind of node. None means that the task does not care."""

    cloud: str | None = None  # lower case; may name a cloud that we lack
    region: str | None = None
    zone: str | None = None
    instance_type: str | None = None
    accelerator: Accelerator | None = None
    cpus: Amount | None = None
    memory_gb: Amount | None = None
    use_spot: bool | None = None
    disk_gb: int | None = None  # a new cluster gets DEFAULT_DISK_GB
    disk_tier: str | None = None
    # As typed: `docker:IMAGE`, a bare name or a cloud's image id; or such values by region.
    image_id: str | Mapping[str, str] | None = None
    min_cuda: tuple[int, int] | None = None
    max_hourly_cost: float | None = None  # dollars for the whole cluster, disk included
    ports: tuple[int, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Limits:
    """What the nodes enforce by themselves. Times are in seconds; None means not given."""

    idle_seconds: float | None = None  # negative: switched off, whatever config.yaml says
    wait_for: Literal["jobs_and_ssh", "jobs", "none"] | None = None
    max_cost: float | None = None
    max_duration: float | None = None
    down: bool | None = None  # delete in place of stopping
    gpu_idle: float | None = None  # ends a job, and not the cluster; negative: switched off

    @property
    def any(self) -> bool:
        """Whether one of them stops or deletes the cluster."""
        idles = self.idle_seconds is not None and self.idle_seconds >= 0
        return idles or self.max_cost is not None or self.max_duration is not None

    def allow(self, seconds: float, hourly_cost: float) -> float:
        """As many of these seconds as the hard limits leave a new machine."""
        budget = self.max_cost and hourly_cost and self.max_cost / hourly_cost * 3600
        return min(seconds, budget or seconds, self.max_duration or seconds)

    @property
    def watches_gpus(self) -> bool:
        return self.gpu_idle is not None and self.gpu_idle >= 0

    def over(self, defaults: Limits) -> Limits:
        """These limits, with what they leave open taken from `defaults`."""
        given = {key: value for key, value in vars(self).items() if value is not None}
        return Limits(**{**vars(defaults), **given})


@dataclass(frozen=True)
class GitSource:
    url: str = field(repr=False)  # may hold a secret, filled in from `$VAR`
    ref: str | None = None


@dataclass(frozen=True)
class Bucket:
    """A bucket, or a folder in one, at a path on every node."""

    path: str
    store: str  # s3, r2, gcs, azure, nebius, coreweave, vastdata, ibm or oci
    name: str
    prefix: str = ""
    mode: Literal["COPY", "MOUNT", "MOUNT_CACHED"] = "COPY"
    account: str | None = None  # the storage account, where an Azure URL names it
    create: bool = False  # given by `name`, so it is made when missing
    uploads: tuple[Path, ...] = ()  # local `source` paths that go into the bucket first
    region: str | None = None  # where an IBM or OCI bucket is given with one


@dataclass(frozen=True)
class RegistryLogin:
    server: str
    username: str
    password: str = field(repr=False)


@dataclass(frozen=True)
class Recovery:
    """`resources.job_recovery`, for managed jobs. Times are in seconds."""

    strategy: Literal["EAGER_NEXT_REGION", "FAILOVER", "NONE"] = "EAGER_NEXT_REGION"
    max_restarts: int = 0  # after the job's own errors
    exit_codes: tuple[int, ...] = ()  # these restart it without using up `max_restarts`
    max_wait: float = 12 * 3600  # for capacity, or for a machine that does not answer
    keep_failed: float = 0  # how long a failed job's machine stays

    @property
    def runs_once(self) -> bool:
        """Whether the job fails when its machine is lost, in place of running on another."""
        return self.strategy == "NONE"


@dataclass(frozen=True)
class PoolSize:
    """The top-level `pool`. A fixed size has the same bound on both sides."""

    start: int
    least: int
    most: int
    queue_length: int = 1  # more waiting jobs than this add a worker, and fewer drop one
    up_seconds: float = 300
    down_seconds: float = 1200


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

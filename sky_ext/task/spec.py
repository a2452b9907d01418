"""The parts of a task, as plain dataclasses. Times are in seconds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

DEFAULT_DISK_GB = 100
NOTIFY_SECRET = "SKY_EXT_NOTIFY"  # The webhook's URL has this name among a task's secrets.

_HOUR = 3600


@dataclass(frozen=True)
class Amount:
    """A quantity that is exact, as in `8`, or a minimum, as in `8+`."""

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

    cloud: str | None = None  # It is in lower case, and may name a cloud that we lack.
    region: str | None = None
    zone: str | None = None
    instance_type: str | None = None
    accelerator: Accelerator | None = None
    cpus: Amount | None = None
    memory_gb: Amount | None = None
    use_spot: bool | None = None
    disk_gb: int | None = None  # With None, a new cluster gets DEFAULT_DISK_GB.
    disk_tier: str | None = None
    # It is as typed: `docker:IMAGE`, a bare name, a cloud's image id, or such values by region.
    image_id: str | Mapping[str, str] | None = None
    min_cuda: tuple[int, int] | None = None
    max_hourly_cost: float | None = None  # It covers the whole cluster, disks included.
    ports: tuple[int, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Limits:
    """What the nodes enforce by themselves. Times are in seconds, and None means not given."""

    idle_seconds: float | None = None  # A negative one switches it off, whatever config.yaml says.
    wait_for: Literal["jobs_and_ssh", "jobs", "none"] | None = None
    max_cost: float | None = None
    max_duration: float | None = None
    down: bool | None = None  # A limit deletes the cluster instead of stopping it.
    gpu_idle: float | None = None  # It ends a job, not the cluster. A negative one is off.

    @property
    def any(self) -> bool:
        """Tell whether one of the limits stops or deletes the cluster."""
        idles = self.idle_seconds is not None and self.idle_seconds >= 0
        return idles or self.max_cost is not None or self.max_duration is not None

    def allow(self, seconds: float, hourly_cost: float) -> float:
        """Return as many of these seconds as the hard limits leave a new machine."""
        budget = self.max_cost and hourly_cost and self.max_cost / hourly_cost * 3600
        return min(seconds, budget or seconds, self.max_duration or seconds)

    @property
    def watches_gpus(self) -> bool:
        return self.gpu_idle is not None and self.gpu_idle >= 0

    def over(self, defaults: Limits) -> Limits:
        """Return these limits, with what they leave open taken from `defaults`."""
        given = {key: value for key, value in vars(self).items() if value is not None}
        return Limits(**{**vars(defaults), **given})


@dataclass(frozen=True)
class Survey:
    """What a task's files and commands ask of a machine, as read where those files are."""

    upload_gb: float = 0.0  # Each node is sent this much.
    docker: str | None = None  # The commands run containers with this program.
    fuse: str | None = None  # They mount a file system with this one.
    installs_torch: bool = False
    pins_old_torch: bool = False  # They install a PyTorch that still runs on a V100.

    @property
    def may_misfit(self) -> bool:
        """Tell whether the commands need something that not every machine has."""
        return bool(self.docker or self.fuse or self.installs_torch)


@dataclass(frozen=True)
class Approval:
    """What the user saw in a plan, for a controller that plans again and cannot ask."""

    notes: tuple[str, ...] = ()  # These were shown, and need not be said again.
    allows_misfits: bool = False  # The choice was a machine on which the task would fail.
    race_size: int = 1
    traffic_ceiling: float | None = None  # These are the most dollars of expected traffic.


@dataclass(frozen=True)
class GitSource:
    url: str = field(repr=False)  # It may hold a secret, filled in from `$VAR`.
    ref: str | None = None


@dataclass(frozen=True)
class BucketInput:
    """The results that one task of a managed job has sent to a folder, and another counts on."""

    location: str  # This is BUCKET or BUCKET/PREFIX.
    job: int
    submitted: float  # Other computers have jobs of the same ids.
    stage: int
    names: tuple[str, ...]  # These patterns match their names in that folder.


@dataclass(frozen=True)
class Bucket:
    """A bucket, or a folder in one, at a path on every node."""

    path: str
    store: str  # It is s3, r2, gcs, azure, nebius, coreweave, vastdata, ibm or oci.
    name: str
    prefix: str = ""
    mode: Literal["COPY", "MOUNT", "MOUNT_CACHED"] = "COPY"
    account: str | None = None  # An Azure URL names the storage account.
    create: bool = False  # A bucket that is given by `name` is made when missing.
    uploads: tuple[Path, ...] = ()  # These local paths go into the bucket first.
    region: str | None = None  # An IBM or OCI bucket may be given with one.
    inputs: tuple[BucketInput, ...] = ()  # It is to show these. managed/bucket_inputs.py sets this.


@dataclass(frozen=True)
class Arrival:
    """A place on the node that shows the folder in which an earlier task's result has its names."""

    stage: int
    result: str  # This is the result's path or pattern.
    inside: str  # Only this part of the folder is shown, or all of it with ".".
    place: str
    is_project: bool = False  # The folder also holds the task's own files.


@dataclass(frozen=True)
class Checkpoints:
    """A folder that is saved as a whole, and put back before `run` in each new attempt."""

    path: str  # It starts with `~` or `/`.
    to: Bucket | None = None  # With None, the saves are kept where the controller runs.
    every: float = 0  # This is the least time between saves.


@dataclass(frozen=True)
class RegistryLogin:
    server: str
    username: str
    password: str = field(repr=False)


@dataclass(frozen=True)
class Recovery:
    """How a managed job is recovered, from `resources.job_recovery`."""

    strategy: Literal["EAGER_NEXT_REGION", "FAILOVER", "NONE"] = "EAGER_NEXT_REGION"
    max_restarts: int = 0  # It counts restarts after the job's own errors.
    exit_codes: tuple[int, ...] = ()  # These restart it without using up `max_restarts`.
    max_wait: float = 12 * 3600  # It bounds a wait for capacity, or for a silent machine.
    keep_failed: float = 0  # A failed job's machine stays this long.
    # The task gave it under these keys, which a verb that has no use for it names.
    keys: tuple[str, ...] = field(default=("resources.job_recovery",), compare=False)

    @property
    def runs_once(self) -> bool:
        """Tell whether the job fails when its machine is lost, instead of running on another."""
        return self.strategy == "NONE"


@dataclass(frozen=True)
class PoolSize:
    """How many workers a pool has, from `pool`. A fixed size has equal bounds."""

    start: int
    least: int
    most: int
    queue_length: int = 1  # More waiting jobs than this add a worker, and fewer drop one.
    up_seconds: float = 300
    down_seconds: float = 1200


@dataclass(frozen=True)
class Probe:
    """A service's readiness probe. Its texts keep their `$VAR`, since a value may be a secret."""

    path: str = "/"
    initial_delay: float = 1200  # It runs from the start of `run` to the first success.
    timeout: float = 15
    interval: float = 10
    failure_seconds: float = 180  # A replica that fails this long without a break is replaced.
    body: str | None = None  # It is JSON, and makes the probe a POST.
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Scaling:
    """How many replicas a service has, and of which kind."""

    least: int = 1
    most: int = 1
    rate: float | None = None  # One replica should take this many requests a second.
    in_flight: float | None = None  # One replica should take this many requests at once.
    window: float = 60  # The rate is averaged over this time.
    upscale_delay: float = 300
    downscale_delay: float = 1200
    spare: int = 0
    on_demand: int = 0  # This many replicas are never spot.
    covers_spot: bool = False  # An on-demand replica stands in for a spot one that cannot be had.
    spreads_spot: bool = False
    max_hourly_cost: float | None = None  # It covers all replicas together.


@dataclass(frozen=True)
class Routing:
    """How a gateway admits requests, and spreads them over the replicas."""

    auth: Literal["token", "none", "passthrough"] = "token"
    round_robin: bool = False
    sticky: bool = False
    stream_timeout: float | None = None  # A replica may be silent for at most this long.
    hold: float | None = None  # A request waits this long for a replica, or else `start_seconds`.
    drain: float = _HOUR  # A replica that is to go has this long to finish its requests.
    tls: tuple[Path, Path] | None = None  # These are the certificate and its key.


@dataclass(frozen=True)
class ServiceSpec:
    """What a task's `service` section says."""

    port: int | None = None
    probe: Probe = field(default_factory=Probe)
    scaling: Scaling = field(default_factory=Scaling)
    routing: Routing = field(default_factory=Routing)
    silence: float = 900  # A replica that has not heard its gateway for this long deletes itself.
    min_ready: float = 30

    @property
    def trial_seconds(self) -> float:
        """Return how long a replica must stay ready to prove its version, over two probes."""
        return max(self.min_ready, self.probe.interval)

    @property
    def start_seconds(self) -> float:
        """Return a generous bound on the time for a replica's machine, setup and server."""
        delay = self.probe.initial_delay
        return max(4 * _HOUR, _HOUR + max(2 * _HOUR, delay) + delay)

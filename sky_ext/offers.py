"""What a cloud can do, what the planner asks it for, and what it has for rent."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sky_ext import codec
from sky_ext.gpus import Gpu
from sky_ext.task.spec import DEFAULT_DISK_GB, Amount

TORCH_CUDA = (13, 0)  # the driver that the wheels of a plain `pip install torch` need


class Feature(enum.Enum):
    MULTI_NODE = "several nodes"
    STOP = "stop and start"  # with the workdir kept
    SPOT = "spot"
    PORTS = "ports"
    PORTS_LATER = "ports after launch"
    VOLUMES = "volumes"
    DOCKER_IMAGE = "Docker images"
    PRIVATE_IMAGE = "private images"
    SELF_STOP = "self-stop"
    SELF_DELETE = "self-delete"
    FUSE = "real bucket mounts"
    MOUNT_ANYWHERE = "mounts outside the home"
    LABELS = "labels"  # a hint: lacking it draws a notice and rules nothing out


@dataclass(frozen=True)
class Hosting:
    """How a cloud holds a rented controller. A marketplace may not: a host can read the keys."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    needs_volume: bool = False  # its CPU machines keep nothing over a stop without one
    identity_setting: str | None = None  # names the identity. The cloud has `identity_variables`


@dataclass(frozen=True)
class Capabilities:
    """Declared data. A feature that `lacks` does not name is supported."""

    title: str
    # container: the cloud runs the image. vm: the launcher runs a Docker image on the machine.
    # own: the user's machines, taken as they are, never chosen unless named and never verified.
    machines: Literal["container", "vm", "own"]
    lacks: Mapping[Feature, str] = field(default_factory=dict)  # the true reason, as a sentence
    caveats: Mapping[Feature, str] = field(default_factory=dict)  # supported, with a condition
    stop_loses: str = ""  # what a stop wipes, as a noun phrase; empty when the disk is kept
    # The settings that give a VM a lasting address and no identity. None: it can be no gateway.
    gateway_settings: Mapping[str, Any] | None = None
    controller: Hosting | None = None
    credential_settings: tuple[str, ...] = ()  # they lead to this computer's own credentials


@dataclass(frozen=True)
class Volume:
    id: str
    name: str  # on the cloud
    zone: str
    size_gb: int
    hourly_cost: float


@dataclass(frozen=True)
class OfferRequest:
    """A cloud may return more than fits: the planner checks every offer again."""

    gpus: tuple[Gpu, ...] = ()  # any one of these models; empty asks for no GPU
    gpu_count: float | None = 0  # per node; None (for listings, or with instance_type) is any
    num_nodes: int = 1
    cpus: Amount | None = None
    memory_gb: Amount | None = None
    disk_gb: int = DEFAULT_DISK_GB
    disk_tier: str | None = None
    region: str | None = None  # matches an offer's region or zone, in any letter case
    zone: str | None = None
    instance_type: str | None = None  # when set, an empty `gpus` means any GPU or none
    spot: bool = False
    min_cuda: tuple[int, int] | None = None
    max_hourly_cost: float | None = None  # for the whole cluster, disk included
    docker_image: str | None = None  # None: the cloud's default image, or none on a VM
    vm_image: str | None = None
    ports: tuple[int, ...] = ()
    volumes: Mapping[str, Volume] = field(default_factory=dict)  # by mount path
    # All that the task needs. A cloud may skip a costly check, such as whether it can grant a
    # VM the right to stop itself, for a feature that is not in here; the offer then `lacks` it.
    needs: frozenset[Feature] = frozenset()
    prices_only: bool = False  # for `gpus`: nothing will be rented


@dataclass(frozen=True, slots=True)
class Offer:
    """One way to rent the request's nodes. Sizes are per node; prices in dollars per node-hour."""

    cloud: str
    instance_type: str
    region: str
    price: float  # compute, for all of the node's GPUs
    disk_price: float = 0.0  # while running
    stopped_price: float = 0.0  # what a stopped node still costs
    zone: str | None = None
    gpu: str | None = None  # a `Gpu.name`
    gpu_count: float = 0
    gpu_memory_gb: float | None = None  # per GPU
    cpus: float | None = None  # None: the cloud does not say
    memory_gb: float | None = None
    disk_gb: int = 0  # what a job will be able to write in its workdir
    spot: bool = False
    cuda: tuple[int, int] | None = None  # the newest that the driver runs, when known
    stock: Literal["none", "low", "medium", "high"] | None = None  # a hint; None is unknown
    price_date: str | None = None  # of a snapshot's price: ISO date or "undated"; None is live
    host: str | None = None  # the physical machine, where the market names it
    lacks: Mapping[Feature, str] = field(default_factory=dict)  # beyond the cloud's own
    notes: tuple[str, ...] = ()  # sentences for the plan, such as bandwidth charges
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON, for the node template
    late_driver: bool = False  # SSH answers before the GPU driver has loaded, at every boot

    @property
    def infra(self) -> str:
        return "/".join(filter(None, (self.cloud, self.region, self.zone)))

    @property
    def machine(self) -> str:
        """One node, in words."""
        what = f"{self.gpu}:{self.gpu_count:g}" if self.gpu else self.instance_type
        return f"{what} spot" if self.spot else what

    @property
    def node_cost(self) -> float:
        return self.price + self.disk_price

    def to_json(self) -> dict[str, Any]:
        return dict(codec.encode(self))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Offer:
        return codec.decode(cls, data)


def meets(have: float | None, wanted: Amount | None) -> bool:
    """A size that the cloud does not state passes: the cloud was told what is wanted."""
    if have is None or wanted is None:
        return True
    return have >= wanted.value if wanted.at_least else abs(have - wanted.value) < 0.5


def same_count(have: float, wanted: float) -> bool:
    """Compare two counts of GPUs, of which a sixth is written 0.167 or 0.166."""
    return abs(have - wanted) < 0.01

"""What a cloud can do, what the planner asks it for, and what it has for rent."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from sky_ext import codec
from sky_ext.gpus import Gpu
from sky_ext.task.spec import DEFAULT_DISK_GB, Amount

TORCH_CUDA = (13, 0)  # The wheels of a plain `pip install torch` need this driver.


class Feature(enum.Enum):
    """Something that a task may need, and that a cloud or an offer may lack."""

    MULTI_NODE = "several nodes"
    STOP = "stop and start"  # The workdir is kept.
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
    RESULTS_ANYWHERE = "results outside the home"  # This includes checkpoints and metrics.
    LABELS = "labels"  # Lacking this draws a notice, and rules nothing out.


@dataclass(frozen=True)
class Hosting:
    """How a cloud holds a rented controller. A marketplace may not: a host can read the keys."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    needs_volume: bool = False  # Without one, its CPU machines keep nothing over a stop.
    # This setting names the identity. The cloud then has `identity_variables`.
    identity_setting: str | None = None


class NodeHome(enum.Enum):
    """Where a node's home is."""

    MACHINE = enum.auto()  # The whole machine is the node's, with its paths and its ports.
    FOLDER = enum.auto()  # It is a folder on a machine that has other uses.
    HERE = enum.auto()  # It is a folder on this computer.


@dataclass(frozen=True)
class Traits:
    """How a provisioner's nodes are to be treated. Each trait is safe when it is left out."""

    runs_image: bool = False  # The provisioner itself runs the task's image.
    may_install: bool = False  # We may install packages, and change what is outside the home.
    may_power_off: bool = False  # A node that cannot be ended otherwise may be powered off.
    named_only: bool = True  # It is asked only when the task or config.yaml names it.
    is_free: bool = False  # The nodes are the user's own, so nothing bills.
    states_hardware: bool = True  # Offers say what their nodes have, and that is checked.
    needs_this_computer: bool = True  # A rented controller could not reach the nodes.
    node_home: NodeHome = NodeHome.FOLDER
    queues: bool = False  # A request may wait in a queue, as `InstanceState.QUEUED`.
    idle_seconds: float | None = None  # Unless told otherwise, an idle cluster stops after this.
    stages: bool = True  # With `queues`, a queued node's route has a `to_storage`.
    keeps_deadline: bool = False  # It ends nodes at the template's `deadline`, which is then fixed.
    keeps_records: bool = False  # A node that is gone leaves objects, until `terminate_instances`.


VM = Traits(
    may_install=True,
    may_power_off=True,
    named_only=False,
    needs_this_computer=False,
    node_home=NodeHome.MACHINE,
)
CONTAINER = replace(VM, runs_image=True)
_KINDS = {"container": CONTAINER, "vm": VM, "own": Traits(is_free=True, states_hardware=False)}


@dataclass(frozen=True)
class Capabilities:
    """What a cloud declares that it can do. A feature that `lacks` does not name is supported."""

    title: str
    machines: Literal["container", "vm", "own"] | None = None  # This is short for usual `traits`.
    lacks: Mapping[Feature, str] = field(default_factory=dict)  # Each has its true reason.
    caveats: Mapping[Feature, str] = field(default_factory=dict)  # These work, with a condition.
    stop_loses: str = ""  # This noun phrase says what a stop wipes, if anything.
    # These settings give a VM a fixed address and no identity. With None, it is no gateway.
    gateway_settings: Mapping[str, Any] | None = None
    controller: Hosting | None = None
    credential_settings: tuple[str, ...] = ()  # These lead to this computer's own credentials.
    # The caveats of these features only explain which offers exist, so they are background.
    background: frozenset[Feature] = frozenset()
    needs_only_a_key: bool = False  # No extra or other program is needed, which suits a first run.
    traits: Traits = Traits()

    def __post_init__(self) -> None:
        if self.machines and self.traits == Traits():
            object.__setattr__(self, "traits", _KINDS[self.machines])


@dataclass(frozen=True)
class Volume:
    """Storage on a cloud that outlives machines."""

    id: str
    name: str  # This is its name on the cloud.
    zone: str
    size_gb: int
    hourly_cost: float


@dataclass(frozen=True)
class OfferRequest:
    """What the planner asks a cloud for. It may return more, since every offer is checked again."""

    gpus: tuple[Gpu, ...] = ()  # Any one of these models will do. Empty asks for no GPU.
    gpu_count: float | None = 0  # This is per node. None, as in listings, allows any count.
    num_nodes: int = 1
    cpus: Amount | None = None
    memory_gb: Amount | None = None
    disk_gb: int = DEFAULT_DISK_GB
    disk_tier: str | None = None
    region: str | None = None  # It matches an offer's region or zone, in any letter case.
    zone: str | None = None
    instance_type: str | None = None  # When it is set, an empty `gpus` means any GPU or none.
    spot: bool = False
    min_cuda: tuple[int, int] | None = None
    max_hourly_cost: float | None = None  # This is for the whole cluster, disk included.
    docker_image: str | None = None  # None means the cloud's default image, or none on a VM.
    vm_image: str | None = None
    ports: tuple[int, ...] = ()
    volumes: Mapping[str, Volume] = field(default_factory=dict)  # These are by mount path.
    # The task needs all of these. A cloud may skip a costly check, such as whether it can grant a
    # VM the right to stop itself, for a feature that is not in here; the offer then `lacks` it.
    needs: frozenset[Feature] = frozenset()
    prices_only: bool = False  # Nothing will be rented, as when `gpus` asks.
    upload_gb: float = 0.0  # The task's own files send this much to each node.


@dataclass(frozen=True, slots=True)
class TrafficPrice:
    """What a node pays for its traffic, and how much of it the task is expected to need."""

    per_gb_in: float
    per_gb_out: float
    expected_gb_in: float = 0.0  # It covers the image, the task's files and an allowance.
    expected_gb_out: float = 0.0

    @property
    def expected_cost(self) -> float:
        """Return the dollars that one node is expected to pay, once and not by the hour."""
        return self.per_gb_in * self.expected_gb_in + self.per_gb_out * self.expected_gb_out


@dataclass(frozen=True, slots=True)
class Offer:
    """One way to rent the request's nodes. Sizes are per node; prices in dollars per node-hour."""

    cloud: str
    instance_type: str
    region: str
    price: float  # This is for the compute, with all of the node's GPUs.
    disk_price: float = 0.0  # This is the disk's price while the node runs.
    stopped_price: float = 0.0  # A stopped node still costs this much.
    zone: str | None = None
    gpu: str | None = None  # This is a `Gpu.name`.
    gpu_count: float = 0
    gpu_memory_gb: float | None = None  # This is per GPU.
    cpus: float | None = None  # This is None if the cloud does not say.
    memory_gb: float | None = None
    disk_gb: int = 0  # A job will be able to write this much in its workdir.
    spot: bool = False
    cuda: tuple[int, int] | None = None  # This is the newest that the driver runs, when known.
    stock: Literal["none", "low", "medium", "high"] | None = None  # It is only a hint.
    price_date: str | None = None  # A snapshot's price has an ISO date or "undated". None is live.
    host: str | None = None  # This is the physical machine, where the market names it.
    lacks: Mapping[Feature, str] = field(default_factory=dict)  # These add to the cloud's own.
    notes: tuple[str, ...] = ()  # These sentences bear on the choice, so the plan shows them.
    details: Mapping[str, Any] = field(default_factory=dict)  # This is JSON, for the node template.
    late_driver: bool = False  # At every boot, SSH answers before the GPU driver has loaded.
    remarks: tuple[str, ...] = ()  # These sentences are background, which `-v` shows.
    traffic: TrafficPrice | None = None  # None means that the cloud quotes no price for it.
    time_limit: float | None = None  # The site ends the nodes after this many seconds.
    free_gpus: int | None = None  # Of one's own GPUs of this model, so many were free there.
    is_checked: bool = False  # The provisioner checks the hardware as it makes each node.

    @property
    def infra(self) -> str:
        return "/".join(filter(None, (self.cloud, self.region, self.zone)))

    @property
    def machine(self) -> str:
        """Describe one node in words."""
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
    """Return whether a size fits. An unstated one does, since the cloud was told what is wanted."""
    if have is None or wanted is None:
        return True
    return have >= wanted.value if wanted.at_least else abs(have - wanted.value) < 0.5


def same_count(have: float, wanted: float) -> bool:
    """Compare two counts of GPUs, of which a sixth is written 0.167 or 0.166."""
    return abs(have - wanted) < 0.01

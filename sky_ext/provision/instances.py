"""The records that pass between the launcher and a provisioner. They are named as in SkyPilot."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sky_ext.errors import CloudUnreachable
from sky_ext.offers import TrafficPrice
from sky_ext.routes import Route
from sky_ext.task.spec import RegistryLogin

# JSON without secrets: the template's `provider` section. The record keeps it, first as rendered
# and then as `bootstrap_instances` completed it. Every function must work from either form,
# because the launcher can die between the two.
ProviderConfig = dict[str, Any]


class InstanceState(enum.Enum):
    QUEUED = "queued"  # waits its turn, and nothing bills; the reason is the queue's own
    PENDING = "pending"
    RUNNING = "running"  # by the cloud's word; only an SSH command makes a cluster UP
    STOPPING = "stopping"
    STOPPED = "stopped"  # and compute is no longer billed
    HALTED = "halted"  # not running, yet compute is still billed
    PREEMPTED = "preempted"  # evicted or outbid; the disk is kept
    FAILED = "failed"
    DELETING = "deleting"
    UNKNOWN = "unknown"  # a state that we have never seen


@dataclass(frozen=True)
class InstanceStatus:
    """What the cloud says that a node is doing."""

    state: InstanceState
    reason: str = ""  # the cloud's own state word and message
    rank: int | None = None
    hourly_cost: float | None = None  # as of now, disk included; None if the cloud does not say
    unbilled_pull: bool = False  # its image is being fetched, and only its disk is billed so far
    may_be_own_doing: bool = False  # PREEMPTED is also how a poweroff from inside shows.
    traffic: TrafficPrice | None = None  # the prices at which its traffic is billed
    ends_at: float | None = None  # when the site's time limit ends it, in seconds since the epoch
    is_suspended: bool = False  # It is PENDING because the site has frozen its processes for now.
    warning: str = ""  # This is bad news of a node that still runs, such as a notice of eviction.


@dataclass(frozen=True)
class ProvisionConfig:
    """What `bootstrap_instances` and `run_instances` are to make."""

    provider_config: ProviderConfig
    node_config: dict[str, Any]  # the template's `node` section
    count: int
    # False once setup has begun: resume what is stopped, but never replace a missing node.
    create_missing: bool = True
    registry_login: RegistryLogin | None = None  # only where the cloud pulls the image


@dataclass(frozen=True)
class ProvisionRecord:
    """What `run_instances` did."""

    head_instance_id: str | None  # None while the cloud has not yet chosen the head
    created_instance_ids: tuple[str, ...] = ()
    resumed_instance_ids: tuple[str, ...] = ()


class Endpoint(NamedTuple):
    host: str
    port: int


@dataclass(frozen=True)
class InstanceInfo:
    """How one node is reached."""

    instance_id: str
    internal_ip: str  # goes into SKYPILOT_NODE_IPS
    ssh: tuple[Endpoint, ...] = ()  # from the laptop, best first; empty until the cloud has one
    ssh_user: str = "root"
    peer_ssh: Endpoint | None = None  # from the head; None means the same way as from the laptop
    ports: Mapping[int, Endpoint] = field(default_factory=dict)  # port on the node -> outside
    hourly_cost: float | None = None  # the rate that the cloud reports, disk included
    started: str | None = None  # any text that changes when the cloud restarts the node
    folder: str | None = None  # short for `route=Route.here(folder)`
    route: Route | None = None  # set in place of `ssh` when a command reaches the node
    devices: tuple[str, ...] | None = None  # its GPUs, as CUDA_VISIBLE_DEVICES has them; None: all
    has_open_ports: bool = False  # every port is reached at `internal_ip`, so `ports` is not needed

    def __post_init__(self) -> None:
        if self.folder and not self.route:
            object.__setattr__(self, "route", Route.here(self.folder))


@dataclass(frozen=True)
class ClusterInfo:
    instances: tuple[InstanceInfo, ...]  # those that exist, by rank: head first
    envs: Mapping[str, str] = field(default_factory=dict)  # job defaults: NCCL_SOCKET_IFNAME


@dataclass(frozen=True)
class CloudCluster:
    """All that an account holds under one name from `names.on_cloud`."""

    name_on_cloud: str
    region: str
    provider_config: ProviderConfig  # enough for `terminate_instances`
    instances: Mapping[str, InstanceStatus] = field(default_factory=dict)
    leftovers: tuple[str, ...] = ()  # the rest, in words: "registry login sx-…"


class PartlyListed(CloudUnreachable):
    """`list_clusters` could ask only some places. What is not among `clusters` may still exist."""

    def __init__(self, message: str, hint: str = "", clusters: Sequence[CloudCluster] = ()) -> None:
        super().__init__(message, hint)
        self.clusters = clusters


@dataclass(frozen=True)
class Account:
    """What `check_credentials` found."""

    id: str  # as from `get_account`
    source: str  # where the credential came from: a variable's name or a path
    balance: float | None = None
    notes: tuple[str, ...] = ()  # what is missing but not fatal, and how to mend it


@dataclass(frozen=True)
class NodeSetup:
    """How the shared boot script is to behave on a cloud's machines."""

    user: str = "root"  # who logs in and runs jobs; empty for whoever runs the boot script
    storage: str | None = None  # the one folder that lasts; None when the whole disk does
    id_variable: str | None = None  # names this node; needed when nodes may share `storage`
    hidden_variables: tuple[str, ...] = ()  # credentials: only `halt_script` gets them
    start_sshd: bool = True  # False where the cloud or the image runs sshd itself
    prelude: str = ""  # POSIX sh that runs first
    # Python 3.8, standard library only. Run on the node as `SCRIPT stop|down REASON`, by root or
    # by `user`; exits 0 once the cloud has accepted. The caller retries, and falls back from
    # `down` to `stop`. Empty when a node can do neither.
    halt_script: str = ""
    # The same in POSIX sh and curl, with the action in $1. It runs whenever `halt_script` has
    # failed, as it does once a job has removed Python.
    halt_fallback: str = ""
    # POSIX sh, run every second during a job, and once at boot. If the cloud has announced that it
    # is taking the node, it prints the seconds of notice and exits 0.
    notice_script: str = ""
    upkeep: str = ""  # POSIX sh that the boot script runs every 20 seconds, once the node is ready

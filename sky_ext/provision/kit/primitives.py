"""What a cloud supplies so that the kit can run its clusters: its nodes, and the calls on them."""

from __future__ import annotations

import abc
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from sky_ext import names, waiting
from sky_ext.errors import BadHost, CloudError, OfferUnavailable, Unsupported
from sky_ext.provision.instances import (
    ClusterInfo,
    InstanceInfo,
    InstanceState,
    InstanceStatus,
    ProviderConfig,
    ProvisionConfig,
)
from sky_ext.provision.kit import create
from sky_ext.provision.kit.delete import Doomed, delete_and_confirm

AT_REST = (InstanceState.STOPPED, InstanceState.PREEMPTED)


@dataclass(frozen=True, kw_only=True)
class Node:
    """A machine, in the terms that all clouds share. A cloud may add fields in a subclass."""

    id: str
    cluster: str  # the cluster's name on the cloud
    rank: int | None  # None until the cloud has ordered a group's members
    state: InstanceState
    reason: str  # the cloud's own state word and message
    hourly_cost: float | None = None  # as of now, disk included
    info: InstanceInfo | None = None  # its addresses, where a listing has them
    unbilled_pull: bool = False  # its image is being fetched, and only its disk is billed so far
    may_be_own_doing: bool = False  # PREEMPTED is also how a poweroff from inside shows
    ends_at: float | None = None  # when the site's time limit ends it
    is_suspended: bool = False  # it is PENDING because the site has frozen its processes for now
    warning: str = ""  # bad news of a node that still runs

    @property
    def label(self) -> str:
        return "a member" if self.rank is None else names.label(self.rank)

    @property
    def status(self) -> InstanceStatus:
        return InstanceStatus(
            self.state,
            self.reason,
            self.rank,
            self.hourly_cost,
            self.unbilled_pull,
            self.may_be_own_doing,
            ends_at=self.ends_at,
            is_suspended=self.is_suspended,
            warning=self.warning,
        )


N = TypeVar("N", bound=Node)


def identify(name: str) -> tuple[str, int] | None:
    """Return the cluster and the rank in a name from `names.node`, or None for any other name."""
    parsed = names.parse(name)
    rank = names.rank_of(parsed.name_on_cloud, name) if parsed else None
    return (parsed.name_on_cloud, rank) if parsed and rank is not None else None


def cluster_of(resource_name: str) -> str:
    """Return the name of the cluster that a resource belongs to, or "" if it is not ours."""
    parsed = names.parse(resource_name)
    return parsed.name_on_cloud if parsed else ""


def statuses(nodes: Iterable[Node]) -> dict[str, InstanceStatus]:
    return {node.id: node.status for node in nodes}


def by_cluster(nodes: Iterable[N]) -> dict[str, list[N]]:
    clusters: dict[str, list[N]] = {}
    for node in nodes:
        clusters.setdefault(node.cluster, []).append(node)
    return clusters


def one_per_rank(nodes: Iterable[N]) -> list[N]:
    """Order nodes by rank, and leave out the duplicates that a repeated create can make."""
    kept: dict[int | str, N] = {}
    for node in sorted(nodes, key=lambda node: node.state is InstanceState.DELETING):
        kept.setdefault(node.id if node.rank is None else node.rank, node)
    return sorted(kept.values(), key=lambda node: (node.rank is None, node.rank))


@dataclass(frozen=True)
class Ready:
    """The node has reached the state that is waited for."""


@dataclass(frozen=True)
class Waiting:
    """The node may yet reach the state that is waited for."""

    reason: str  # what for, in the cloud's own words


@dataclass(frozen=True)
class Dead:
    """The node will never reach the state that is waited for."""

    error: CloudError  # why waiting is of no use; its class is the launcher's next move


Outlook = Ready | Waiting | Dead


@dataclass(frozen=True)
class Pause:
    """The time between two looks at a starting cluster."""

    gap: float  # the seconds that the user would like it to take
    crowd: int  # how many clusters this process is waiting for on this cloud, as in a race
    left: float  # seconds to the deadline

    def sleep(self, seconds: float) -> None:
        waiting.sleep(min(seconds, self.left))


class Primitives(abc.ABC, Generic[N]):
    """One cluster on one cloud, for the length of one call of the contract.

    `nodes`, `create` and `delete` make a cloud; `start` and `stop` make one that can stop. The
    other methods have defaults, for a cloud to override where it differs.
    """

    cloud: ClassVar[str]  # its name in messages
    noun: ClassVar[str] = "instance"
    hint: ClassVar[str] = ""  # what to do about survivors of a delete, if not to use the console
    size_key: ClassVar[str] = "num_nodes"  # where the provider config has the number of nodes
    one_at_a_time: ClassVar[bool] = False  # whether creates and starts must take turns
    poll_gap: ClassVar[float] = 5.0  # the longest, in seconds
    # States that must pass before a node can be started, or created again under its name.
    unsettled: ClassVar[tuple[InstanceState, ...]] = (InstanceState.STOPPING,)

    def __init__(self, name: str, provider: ProviderConfig) -> None:
        self.name, self.provider = name, provider
        self._began = time.monotonic()

    @abc.abstractmethod
    def nodes(self) -> Sequence[N]:
        """List all of this cluster's nodes, oldest first, or raise. Never list a part."""

    @abc.abstractmethod
    def create(self, rank: int, config: ProvisionConfig) -> str:
        """Send one create and return the id. Raise `Transient` if it may have had effect."""

    @abc.abstractmethod
    def delete(self, node: N) -> None:
        """Ask for a node's deletion. A node that is already gone is success."""

    def start(self, node: N, config: ProvisionConfig) -> None:
        """Ask for a stopped node to start."""
        raise Unsupported(f"{self.cloud} cannot start {self.title(node)} again.")

    def stop(self, node: N) -> None:
        """Ask for a stop. It is called in any state, so that it can cancel a queued start."""
        raise Unsupported(f"{self.cloud} cannot stop {self.title(node)}.")

    # Converging

    def needs_start(self, node: N) -> bool:
        return node.state in (*AT_REST, InstanceState.HALTED)

    def rent(self, rank: int, config: ProvisionConfig) -> str:
        """Create the node of this rank exactly once, and return its id."""
        find = functools.partial(self.ids_of, rank)
        return create.create_once(lambda: self.create(rank, config), find, self.discard)

    def equip(self, ids: Sequence[str], config: ProvisionConfig) -> None:
        """Give all nodes, new or not, what takes a call of its own, such as a key.

        It must be safe to repeat.
        """

    def ids_of(self, rank: int) -> list[str]:
        """Return the ids of the nodes that have this rank."""
        return [node.id for node in self.nodes() if node.rank == rank]

    def discard(self, node_id: str) -> None:
        """Delete a node that nobody wanted, and see it gone."""
        self.clear(lambda: [self.doom(node) for node in self.nodes() if node.id == node_id])

    # Waiting

    @property
    def size(self) -> int:
        return int(self.provider[self.size_key])

    @property
    def lagging(self) -> bool:
        """Say whether the cloud may not yet show what was done just before this call."""
        return time.monotonic() - self._began < create.LAG

    @property
    def expects_more(self) -> bool:
        """Say whether a node that was never listed may yet appear."""
        return time.monotonic() - self._began < 2 * create.LAG

    def look(self) -> Sequence[N]:
        """List the nodes for one poll of a starting cluster."""
        return self.nodes()

    def pause(self, pause: Pause) -> None:
        """Sleep between two polls.

        By default, clusters that start together share one cluster's pace, and each polls at least
        every `poll_gap` seconds.
        """
        pause.sleep(min(pause.gap * pause.crowd, self.poll_gap))

    def starting(self, node: N) -> Outlook:
        """Judge a node's state for a caller who waits to log in."""
        text = f"{self.cloud} reports {self.title(node)} as {node.reason}."
        if node.state in (InstanceState.FAILED, InstanceState.DELETING):
            return Dead(BadHost(text))
        if node.state in AT_REST and not self.lagging:
            return Dead(
                (BadHost if node.state is InstanceState.STOPPED else OfferUnavailable)(text)
            )
        reachable = node.info and (node.info.ssh or node.info.route)
        return (
            Ready() if node.state is InstanceState.RUNNING and reachable else Waiting(node.reason)
        )

    def stopping(self, node: N) -> Outlook:
        """Judge a node's state for a caller who waits for it to stop."""
        return Ready() if node.state in AT_REST else Waiting(node.reason)

    def diagnose(self, node: N) -> str:
        """Say more about why a node has not started by the deadline. It may take seconds."""
        return ""

    def lately(self) -> Sequence[N]:
        """List the nodes whose addresses are wanted. A listing of a second ago will do."""
        return self.nodes()

    def addresses(self, nodes: Sequence[N]) -> ClusterInfo:
        """Return how these nodes are reached."""
        return ClusterInfo(tuple(node.info for node in nodes if node.info))

    # Stopping and deleting

    def targets(self, worker_only: bool) -> Sequence[N]:
        """List the nodes that a stop or a delete is for."""
        return [node for node in self.nodes() if node.rank != 0 or not worker_only]

    def terminate(self, worker_only: bool) -> None:
        """Delete the nodes. A cloud whose bootstrap makes resources goes on to `clear` those."""
        self.clear(lambda: [self.doom(node) for node in self.targets(worker_only)])

    def clear(self, remaining: Callable[[], Sequence[Doomed]]) -> None:
        """Delete all that `remaining` lists, and see it gone."""
        delete_and_confirm(self.cloud, remaining, self.hint)

    def doom(self, node: N) -> Doomed:
        """Describe a node for `clear`, with its cost."""
        cost = "cost unknown" if node.hourly_cost is None else f"${node.hourly_cost:.2f}/h"
        title = f"{node.label} ({self.noun} {node.id}, {cost})"
        return Doomed(node.id, title, functools.partial(self.delete, node))

    def title(self, node: N) -> str:
        """Name a node for a message."""
        return f"{node.label} ({self.noun} {node.id})"

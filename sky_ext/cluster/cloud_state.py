"""Turns a cloud's word on a rental into a verdict, for the controller and `status --refresh`.

A cloud that cannot be asked gives no verdict. That is an error, and never means "gone".
"""

from __future__ import annotations

import enum
import math
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from sky_ext import errors, shell_keys
from sky_ext.cluster import messages
from sky_ext.config import Config, reader
from sky_ext.provision import registry
from sky_ext.provision.instances import CloudCluster, InstanceState, InstanceStatus, PartlyListed
from sky_ext.provision.registry import Cloud
from sky_ext.state import rentals
from sky_ext.state.records import Rental

Instances = Mapping[str, InstanceStatus]
_LISTING_SECONDS = 4.0  # One listing serves all of an account's machines for this long.


class Verdict(enum.Enum):
    """What has become of a node, or of a whole rental."""

    RUNNING = enum.auto()
    QUEUED = enum.auto()  # It waits its turn.
    PENDING = enum.auto()  # It is on its way up, or in a state that we do not know.
    BROKEN = enum.auto()  # The head runs, and a worker does not.
    STOPPING = enum.auto()
    HALTED = enum.auto()  # It has gone off from inside, and still bills.
    STOPPED = enum.auto()
    PREEMPTED = enum.auto()
    GONE = enum.auto()  # It is deleted or has failed, so its disk cannot be had.

    @property
    def may_run(self) -> bool:
        return self in (Verdict.RUNNING, Verdict.QUEUED, Verdict.PENDING, Verdict.BROKEN)

    @property
    def is_at_rest(self) -> bool:
        """Return whether it has its disk, and only that bills."""
        return self in (Verdict.STOPPED, Verdict.PREEMPTED)


_VERDICTS = {
    InstanceState.RUNNING: Verdict.RUNNING,
    InstanceState.QUEUED: Verdict.QUEUED,
    InstanceState.PENDING: Verdict.PENDING,
    InstanceState.UNKNOWN: Verdict.PENDING,
    InstanceState.STOPPING: Verdict.STOPPING,
    InstanceState.HALTED: Verdict.HALTED,
    InstanceState.STOPPED: Verdict.STOPPED,
    InstanceState.PREEMPTED: Verdict.PREEMPTED,
    InstanceState.FAILED: Verdict.GONE,
    InstanceState.DELETING: Verdict.GONE,
}


def judge_node(status: InstanceStatus | None) -> Verdict:
    """Return the verdict on one node. None stands for one that its cloud does not list."""
    return _VERDICTS[status.state] if status else Verdict.GONE


def judge(rental: Rental, instances: Instances) -> Verdict:
    """Return the verdict on a rental, which is that on its head unless a worker is missing."""
    head, *workers = (instances.get(node.instance_id) for node in rental.nodes)
    verdict = judge_node(head)
    if verdict is Verdict.PREEMPTED and head and head.may_be_own_doing:
        return Verdict.STOPPED
    if verdict.may_run and not all(judge_node(each).may_run for each in workers):
        return Verdict.BROKEN
    return verdict


@dataclass
class AccountListing:
    """One account's clusters, from one listing."""

    cloud: Cloud
    account: str
    clusters: dict[str, CloudCluster] = field(default_factory=dict)
    gap: PartlyListed | None = None  # This names the places that could not be asked.

    @classmethod
    def of(cls, cloud: Cloud) -> AccountListing:
        """Ask the cloud for its account and that account's clusters."""
        account = cloud.api.get_account(cloud.settings)
        try:
            found, gap = cloud.api.list_clusters(cloud.settings), None
        except PartlyListed as error:
            found, gap = list(error.clusters), error
        return cls(cloud, account, {each.name_on_cloud: each for each in found}, gap)


def look(rental: Rental, fresh: bool = False) -> Verdict:
    """Ask the rental's cloud for a verdict, and raise if it cannot be asked.

    Good news may be a few seconds old, unless `fresh`. Bad news is always asked a second time.
    """
    listing = _shared_listing(rental.offer.cloud).get(fresh)
    listed = listing.clusters.get(rental.name_on_cloud)
    if listed and (verdict := judge(rental, listed.instances)) in (
        Verdict.RUNNING,
        Verdict.QUEUED,
        Verdict.PENDING,
    ):
        return verdict
    cloud = cloud_of(rental, reader.load(lenient=True))
    confirm_account(rental, cloud, listing.account)
    return judge(rental, cloud.api.query_instances(rental.name_on_cloud, rental.provider_config))


def why_lost(rental: Rental) -> str:
    """Return the cloud's own reason for taking or restarting the rental's nodes, if it has one."""
    with suppress(errors.CloudError, errors.PluginError, errors.UsageError):
        if (cloud := cloud_of(rental, reader.load(lenient=True))).has("explain_loss"):
            return cloud.optional.explain_loss(rental.name_on_cloud, rental.provider_config)
    return ""


def listed(rental: Rental) -> Instances:
    """Return the rental's nodes as a recent listing has them, which may lack some."""
    found = _shared_listing(rental.offer.cloud).get(False).clusters.get(rental.name_on_cloud)
    return found.instances if found else {}


class _SharedListing:
    """The latest listing of one account, so that many machines cost one request."""

    def __init__(self, cloud: str) -> None:
        self._cloud, self._lock = cloud, threading.Lock()
        self._asked = self._answered = -math.inf
        self._latest: AccountListing | errors.SkyExtError = errors.CloudUnreachable("Not asked.")

    def get(self, fresh: bool) -> AccountListing:
        called = time.monotonic()
        with self._lock:
            if self._asked < called if fresh else called - self._answered >= _LISTING_SECONDS:
                self._ask()
            latest = self._latest
        if isinstance(latest, errors.SkyExtError):
            raise latest.with_traceback(None)
        return latest

    def _ask(self) -> None:
        asked = time.monotonic()
        try:
            self._latest = AccountListing.of(registry.load(self._cloud, reader.load(lenient=True)))
        except (errors.CloudError, errors.PluginError, errors.UsageError) as error:
            self._latest = error
        self._asked, self._answered = asked, time.monotonic()


_listings: dict[tuple[str, str], _SharedListing] = {}


def _shared_listing(cloud: str) -> _SharedListing:
    return _listings.setdefault((cloud, repr(shell_keys.in_use(cloud))), _SharedListing(cloud))


def cloud_of(rental: Rental, config: Config) -> Cloud:
    """Load the rental's cloud, with the settings of its launch."""
    return registry.load(rental.offer.cloud, config, rental.cloud_settings)


def confirm_account(rental: Rental, cloud: Cloud, account: str | None = None) -> Rental:
    """Raise unless the present credentials see the rental's account, or its nodes.

    Under another account, every listing would say "gone".
    """
    account = account or cloud.api.get_account(cloud.settings)
    if account in (rental.account, rental.other_account):
        return rental
    try:
        seen = bool(cloud.api.query_instances(rental.name_on_cloud, rental.provider_config))
    except errors.CredentialsRejected:
        seen = False
    if not seen:
        raise errors.AccountMismatch(
            f"The present {cloud.title} credentials cannot see the account that launched "
            f"{rental.name!r}, so it may still {messages.risk(rental)}.",
            "Switch back to that account. If you know that the cluster is gone, forget it with "
            f"`sky-ext down --purge {rental.name}`.",
        )
    return rentals.seen_by(rental, account)

"""What the clouds say of many rentals, from one shared listing per account."""

from __future__ import annotations

import enum
import threading
import time
from collections import defaultdict
from contextlib import suppress

from sky_ext import errors
from sky_ext.cluster import lookup
from sky_ext.cluster.refresh import AccountListing, Instances
from sky_ext.config import reader
from sky_ext.provision import registry
from sky_ext.provision.instances import InstanceState
from sky_ext.state.records import Rental

ROUND_SECONDS = 4.0
_MAY_RUN = {InstanceState.RUNNING, InstanceState.PENDING, InstanceState.UNKNOWN}
_LOST = {InstanceState.FAILED, InstanceState.DELETING}

_turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
_latest: dict[
    str, tuple[float, float, AccountListing | None]
] = {}  # with when it was asked and answered


class Sight(enum.Enum):
    UNKNOWN = enum.auto()  # the cloud could not be asked, which never means gone
    RUNNING = enum.auto()
    BROKEN = enum.auto()  # the head runs, and a worker does not
    OFF = enum.auto()  # the head is stopped or preempted, and has its disk
    GONE = enum.auto()  # the head is deleted or has failed


def look(rental: Rental, fresh: bool = False) -> Sight:
    """At most a round old or, if `fresh`, from a listing that began after this call."""
    if not (listing := _listing(rental.offer.cloud, fresh)):
        return Sight.UNKNOWN
    listed = listing.clusters.get(rental.name_on_cloud)
    if listed and _judge(rental, listed.instances) is Sight.RUNNING:
        return Sight.RUNNING
    with suppress(errors.CloudError, errors.PluginError, errors.UsageError):
        cloud = lookup.cloud_of(rental, reader.load(lenient=True))  # bad news is asked again
        lookup.confirm_account(rental, cloud, listing.account)
        return _judge(
            rental, cloud.api.query_instances(rental.name_on_cloud, rental.provider_config)
        )
    return Sight.UNKNOWN


def is_preempted(rental: Rental) -> bool:
    """Whether the cloud says that it took the head. Most show that like any other stop."""
    listing = _listing(rental.offer.cloud, False)
    listed = listing.clusters.get(rental.name_on_cloud) if listing else None
    head = listed.instances.get(rental.nodes[0].instance_id) if listed else None
    return bool(head and head.state is InstanceState.PREEMPTED)


def _judge(rental: Rental, instances: Instances) -> Sight:
    found = [instances.get(node.instance_id) for node in rental.nodes]
    head, *workers = (each.state if each else InstanceState.DELETING for each in found)
    if head not in _MAY_RUN:
        return Sight.GONE if head in _LOST else Sight.OFF
    return Sight.RUNNING if set(workers) <= _MAY_RUN else Sight.BROKEN


def _listing(cloud: str, fresh: bool) -> AccountListing | None:
    called = time.monotonic()
    with _turns[cloud]:
        if cloud in _latest:
            asked, answered, listing = _latest[cloud]
            if asked >= called if fresh else called - answered < ROUND_SECONDS:
                return listing
        asked, listing = time.monotonic(), None
        with suppress(errors.CloudError, errors.PluginError, errors.UsageError):
            listing = AccountListing.of(registry.load(cloud, reader.load(lenient=True)))
        _latest[cloud] = asked, time.monotonic(), listing
        return listing

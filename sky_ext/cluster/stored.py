"""From a cluster's name to its record, and from the record back to its cloud."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from sky_ext import names
from sky_ext.errors import AccountMismatch, ClusterNotFound, CredentialsRejected
from sky_ext.events import Report, Step
from sky_ext.state import database, locks
from sky_ext.state.records import Record

if TYPE_CHECKING:
    from sky_ext.config import Config
    from sky_ext.provision.offers import Offer
    from sky_ext.provision.registry import Cloud


def find(name: str) -> Record:
    if record := database.cluster(names.check(name)):
        return record
    raise not_found(name)


def not_found(name: str) -> ClusterNotFound:
    import difflib

    if name.isprintable() and (closed := database.last_closed(name)):
        why = f": {closed.reason}" if closed.reason else ""
        return ClusterNotFound(
            f"Cluster {name!r} is gone{why}.", "`sky-ext launch` makes a new one."
        )
    near = difflib.get_close_matches(name, [record.name for record in database.clusters()], 1)
    hint = f"Did you mean {near[0]!r}?" if near else "`sky-ext status --refresh` lists them all."
    return ClusterNotFound(f"There is no cluster named {name!r}.", hint)


def locked(name: str, config: Config, report: Report) -> AbstractContextManager[None]:
    waiting = Step(f"Waiting for another command that is working on {name}")
    return locks.cluster(names.check(name), config.provision_timeout + 600, lambda: report(waiting))


def cloud_of(record: Record, config: Config) -> Cloud:
    from sky_ext.provision import registry

    return registry.load(record.cloud, config, record.cloud_settings)


def offer_of(record: Record) -> Offer:
    from sky_ext.provision.offers import Offer

    return Offer.from_json(record.offer)


def confirm_account(record: Record, cloud: Cloud, account: str | None = None) -> None:
    """Under another account, every listing would say "gone". A new key must see the nodes."""
    account = account or cloud.api.get_account(cloud.settings)
    if account in (record.account, record.other_account):
        return
    try:
        seen = bool(cloud.api.query_instances(record.name_on_cloud, record.provider_config))
    except CredentialsRejected:
        seen = False
    if not seen:
        raise AccountMismatch(
            f"The present {cloud.title} credentials cannot see the account that launched "
            f"{record.name!r}, so it may still be billing.",
            "Switch back to that account. If you know that the cluster is gone, forget it with "
            f"`sky-ext down --purge {record.name}`.",
        )
    record.other_account = account


def close(record: Record, reason: str = "") -> None:
    """Only for a cluster that its cloud has confirmed gone, or that the user has purged."""
    record.reason = reason
    database.close(record)
    remove_files(record.name_on_cloud)


def remove_files(name_on_cloud: str) -> None:
    from sky_ext.remote import keys, ssh_config

    ssh_config.path(name_on_cloud).unlink(missing_ok=True)
    keys.remove(name_on_cloud)

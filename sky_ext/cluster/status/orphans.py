"""What is ours on a cloud and has no record here. Found by name alone, so no state is needed."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from sky_ext import errors, names, parallel
from sky_ext.cluster.rent import release
from sky_ext.cluster.status.refresh import Listing
from sky_ext.config import Config
from sky_ext.provision import registry
from sky_ext.provision.instances import CloudCluster
from sky_ext.provision.offers import Volume
from sky_ext.provision.registry import Cloud
from sky_ext.state import rentals, volumes


@dataclass(frozen=True)
class Orphan:
    cloud: Cloud
    name: names.CloudName
    thing: CloudCluster | Volume

    @property
    def is_cluster(self) -> bool:
        return isinstance(self.thing, CloudCluster)

    @property
    def infra(self) -> str:
        place = self.thing.zone if isinstance(self.thing, Volume) else self.thing.region
        return f"{self.cloud.name}/{place}".rstrip("/")

    @property
    def num_nodes(self) -> int:
        return 0 if isinstance(self.thing, Volume) else len(self.thing.instances)

    @property
    def hourly_cost(self) -> float:
        if isinstance(self.thing, Volume):
            return self.thing.hourly_cost
        return sum(status.hourly_cost or 0.0 for status in self.thing.instances.values())

    @property
    def contents(self) -> str:
        if isinstance(self.thing, Volume):
            return f"volume {self.thing.id}, {self.thing.size_gb} GB"
        nodes = [
            f"{each} {status.state.value}{' at an unknown rate' * (status.hourly_cost is None)}"
            for each, status in self.thing.instances.items()
        ]
        return ", ".join([*nodes, *self.thing.leftovers])

    def delete(self) -> None:
        if isinstance(self.thing, Volume):
            self.cloud.optional.delete_volume(self.thing.id, self.cloud.settings)
        else:
            self.cloud.api.terminate_instances(self.name.name_on_cloud, self.thing.provider_config)
            release.remove_files(self.name.name_on_cloud)


def recorded() -> set[str]:
    """Names on clouds, and volume ids, that have a record."""
    kept = volumes.list_volumes()
    return {
        *(rental.name_on_cloud for rental in rentals.present()),
        *(volume.name_on_cloud for volume in kept),
        *(volume.id for volume in kept if volume.id),
    }


def clouds_to_search(config: Config) -> list[str]:
    allowed = config.allowed_clouds
    return [name for name in registry.installed() if allowed is None or name in allowed]


def is_unused(error: errors.SkyExtError) -> bool:
    """The user has not set that cloud up, so nothing there can be theirs."""
    return isinstance(error, errors.CredentialsMissing)


def in_listing(listing: Listing, known: Collection[str]) -> list[Orphan]:
    """Those of every owner. `known` is `recorded()` from before the listing."""
    cloud = listing.cloud
    things: list[tuple[str, CloudCluster | Volume]] = list(listing.clusters.items())
    listed = []
    if cloud.has("list_volumes"):
        # A key that may not list volumes cannot have made one, and must still see its machines.
        with suppress(errors.CredentialsRejected):
            listed = cloud.optional.list_volumes(cloud.settings)
    known = {*known, *recorded()}  # a launch may have begun, or a down ended, meanwhile
    things += [(volume.name, volume) for volume in listed if volume.id not in known]
    parsed = [(names.parse(name), thing) for name, thing in things if name not in known]
    return [Orphan(cloud, name, thing) for name, thing in parsed if name]


def named(name: str, config: Config) -> tuple[list[Orphan], list[errors.SkyExtError]]:
    """This owner's orphans of that name, and the errors of clouds that could not be asked."""
    known, clouds = recorded(), clouds_to_search(config)
    answers = parallel.attempt_all(
        lambda cloud: in_listing(Listing.of(registry.load(cloud, config)), known), clouds
    )
    found, failures = [], []
    for answer in answers:
        if isinstance(answer, errors.SkyExtError):
            failures.append(answer)
        elif isinstance(answer, Exception):
            raise answer
        else:
            found += [each for each in answer if each.name.owner == config.owner]
    # A volume outlives its clusters on purpose, so a cluster's short name never selects one.
    exact = [each for each in found if each.name.name_on_cloud == name]
    by_slug = [each for each in found if each.name.slug == names.slug(name) and each.is_cluster]
    # Short names are cut and folded, so only one that can mean nothing else will do.
    if not exact and (by_slug[1:] or (by_slug and len(name) > names.MAX_SLUG)):
        full = ", ".join(each.name.name_on_cloud for each in by_slug)
        raise errors.UsageError(
            f"{name!r} has no record, and may mean more than one cluster.",
            f"Give `down` the full name of each orphan to delete: {full}",
        )
    return exact or by_slug, [error for error in failures if not is_unused(error)]

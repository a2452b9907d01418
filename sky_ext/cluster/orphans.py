"""Finds what is ours on a cloud and has no record here. Names suffice, so no state is needed."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from sky_ext import errors, names, parallel
from sky_ext.cluster import lookup, release
from sky_ext.cluster.cloud_state import AccountListing
from sky_ext.config import Config
from sky_ext.events import Notice, Report
from sky_ext.offers import Volume
from sky_ext.provision import registry
from sky_ext.provision.instances import CloudCluster, InstanceState
from sky_ext.provision.registry import Cloud
from sky_ext.state import rentals, volumes


@dataclass(frozen=True)
class Orphan:
    """A cluster or volume that carries one of our names, and has no record."""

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
    def is_running(self) -> bool:
        nodes = () if isinstance(self.thing, Volume) else self.thing.instances.values()
        return any(status.state is not InstanceState.STOPPED for status in nodes)

    @property
    def contents(self) -> str:
        """Describe what the orphan consists of."""
        if isinstance(self.thing, Volume):
            return f"volume {self.thing.id}, {self.thing.size_gb} GB"
        nodes = []
        for each, status in self.thing.instances.items():
            rate = " at an unknown rate" if status.hourly_cost is None else ""
            nodes.append(f"{each} {status.state.value}{rate}")
        return ", ".join([*nodes, *self.thing.leftovers])

    def delete(self) -> None:
        """Delete the orphan from its cloud."""
        if isinstance(self.thing, Volume):
            self.cloud.optional.delete_volume(self.thing.id, self.cloud.settings)
        else:
            self.cloud.api.terminate_instances(self.name.name_on_cloud, self.thing.provider_config)
            release.remove_files(self.name.name_on_cloud)


def named(name: str, config: Config, has_state: bool, report: Report) -> list[Orphan]:
    """Return this owner's orphans that the name selects.

    If there is none, it raises, unless the name is that of a past cluster.
    """
    found, failures = _search(config, recorded() if has_state else None)
    chosen = [each for each in found if each.name.name_on_cloud == name]
    namesakes = [] if chosen else _namesakes(name, found)
    full = ", ".join(each.name.name_on_cloud for each in namesakes)
    if namesakes and has_state and names.slug(name) in used_slugs():
        text = f"Left alone: {full}, an orphan that may be another computer's {name}."
        report(Notice(f"{text} Only that full name selects it.", warning=True))
    # Short names are cut and folded, so only one that can mean nothing else will do.
    elif namesakes[1:] or (namesakes and len(name) > names.MAX_SLUG):
        raise errors.UsageError(
            f"{name!r} has no record, and may mean more than one cluster.",
            f"Give the full name of each orphan that you mean: {full}",
        )
    else:
        chosen += namesakes
    if chosen or (has_state and rentals.last_closed(name)):
        for failure in failures:
            report(Notice(f"Could not look for orphans everywhere: {failure.message}", True))
    elif failures:
        message = f"There is no record of {name!r}, and a cloud could not be asked for orphans."
        raise errors.CloudUnreachable(f"{message} {failures[0].message}", failures[0].hint)
    elif has_state:
        raise lookup.not_found(name)
    else:
        hint = "Move the state file aside, and `sky-ext status --refresh` lists what they have."
        raise errors.ClusterNotFound(f"The clouds have no cluster of yours named {name!r}.", hint)
    return chosen


def warn_of_namesakes(name: str, config: Config, report: Report) -> None:
    """Warn if an orphan has the name of a cluster that is about to be launched.

    Only a chosen owner id can be shared, so without one no cloud is asked.
    """
    if config.owner_id is None:
        return
    answer = parallel.within(config.plan_timeout, lambda: _search(config, recorded())[0])
    for each in [] if isinstance(answer, Exception) else _namesakes(name, answer):
        text = (
            f"Another cluster named {name} has your owner_id, and no record here: "
            f"{each.name.name_on_cloud} on {each.infra}, at ${each.hourly_cost:.2f}/h. It may be "
            "another computer's. This launch makes a separate one."
        )
        report(Notice(text, warning=True))


def _namesakes(name: str, found: list[Orphan]) -> list[Orphan]:
    """Return the clusters with this short name. Volumes outlive clusters, so they never match."""
    return [each for each in found if each.name.slug == names.slug(name) and each.is_cluster]


def _search(
    config: Config, known: Collection[str] | None
) -> tuple[list[Orphan], list[errors.SkyExtError]]:
    """Return this owner's orphans, and the errors of clouds that could not be asked."""
    found: list[Orphan] = []
    failures: list[errors.SkyExtError] = []

    def search(cloud: str) -> list[Orphan]:
        listing = AccountListing.of(registry.load(cloud, config))
        if listing.gap:
            failures.append(listing.gap)
        return in_listing(listing, known)

    for answer in parallel.attempt_all(search, clouds_to_search(config)):
        if isinstance(answer, errors.SkyExtError):
            failures.append(answer)
        elif isinstance(answer, Exception):
            raise answer
        else:
            found += [each for each in answer if each.name.owner == config.owner]
    return found, [error for error in failures if not is_unused(error)]


def in_listing(listing: AccountListing, known: Collection[str] | None) -> list[Orphan]:
    """Return the orphans of every owner in a listing.

    `known` is what `recorded` gave before the listing, or None if the state cannot be read.
    """
    cloud = listing.cloud
    things: list[tuple[str, CloudCluster | Volume]] = list(listing.clusters.items())
    listed = []
    if cloud.has("list_volumes") and not cloud.traits.is_free:  # We make none on those.
        # A key that may not list volumes cannot have made one, and must still see its machines.
        with suppress(errors.CredentialsRejected):
            listed = cloud.optional.list_volumes(cloud.settings)
    # A launch may have begun, or a down ended, meanwhile.
    known = () if known is None else {*known, *recorded()}
    things += [(volume.name, volume) for volume in listed if volume.id not in known]
    parsed = [(names.parse(name), thing) for name, thing in things if name not in known]
    return [Orphan(cloud, name, thing) for name, thing in parsed if name]


def recorded() -> set[str]:
    """Return the names on clouds, and the volume ids, that have a record."""
    kept = volumes.list_volumes()
    return {
        *(rental.name_on_cloud for rental in rentals.present()),
        *(volume.name_on_cloud for volume in kept),
        *(volume.id for volume in kept if volume.id),
    }


def used_slugs() -> set[str]:
    """Return the short names of this home's clusters, past ones too. They select no orphan.

    An orphan may be a live cluster of another home that has the same owner id.
    """
    return set(map(names.slug, rentals.names_used()))


def clouds_to_search(config: Config) -> list[str]:
    """Return the installed clouds that the settings allow."""
    return list(filter(config.allows, registry.installed()))


def is_unused(error: errors.SkyExtError) -> bool:
    """Return whether the error shows a cloud that is not set up, and so holds nothing of ours."""
    return isinstance(error, errors.CredentialsMissing)

"""`status --refresh`: one listing per account refreshes its records and finds its orphans."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from sky_ext import errors, names, parallel
from sky_ext.cluster.status import orphans, refresh
from sky_ext.cluster.status.model import Cluster
from sky_ext.config import reader
from sky_ext.events import Notice, Report, Step
from sky_ext.state.records import Rental, Status


def ask(
    known: Sequence[Rental], patterns: Sequence[str], all_owners: bool, report: Report
) -> list[Cluster]:
    """Refresh the records, and return the orphans that the patterns select."""
    config, recorded = reader.load(report), orphans.recorded()
    searching = not patterns or bool(set(patterns) - {rental.name for rental in known})
    clouds = {rental.offer.cloud for rental in known}
    clouds.update(orphans.clouds_to_search(config) if searching else ())
    report(Step("Asking the clouds"))

    def ask_cloud(cloud: str) -> list[orphans.Orphan]:
        own = [rental for rental in known if rental.offer.cloud == cloud]
        listing = refresh.many(own, cloud, config, report)
        try:
            if isinstance(listing, errors.SkyExtError):
                raise listing
            return orphans.in_listing(listing, recorded) if searching else []
        except (errors.CloudError, errors.PluginError, errors.UsageError) as error:
            if searching and not orphans.is_unused(error):
                report(Notice(f"Could not look for orphans on {cloud}: {error.message}", True))
            return []

    found = [each for some in parallel.map_all(ask_cloud, sorted(clouds)) for each in some]
    meanings = Counter(each.name.slug for each in found if _is_own_cluster(each, config.owner))
    taken = orphans.used_slugs()
    taken.update(slug for slug, count in meanings.items() if count > 1)
    rows = [_describe(each, config.owner, taken) for each in found]
    if not (all_owners or patterns):
        _mention([each for each in found if each.name.owner != config.owner], report)
    slugs = [pattern if names.is_wildcard(pattern) else names.slug(pattern) for pattern in patterns]
    return [
        row
        for row in rows
        if (all_owners or not row.owner)
        and (names.selects(slugs, row.name) or row.name_on_cloud in patterns)
    ]


def _mention(others: list[orphans.Orphan], report: Report) -> None:
    """They may be the user's own, from another computer or an earlier home."""
    if billing := [each for each in others if each.hourly_cost or each.is_running]:
        places = ", ".join(sorted({each.cloud.title for each in billing}))
        text = (
            f"Other owners' sky-ext machines or disks are billing on your {places} account, at "
            f"${sum(each.hourly_cost for each in billing):.2f}/h, which the total leaves out. "
            "`sky-ext status --all-owners` lists them."
        )
        report(Notice(text, warning=True))


def _is_own_cluster(orphan: orphans.Orphan, owner: str) -> bool:
    return orphan.is_cluster and orphan.name.owner == owner


def _describe(orphan: orphans.Orphan, owner: str, taken: set[str]) -> Cluster:
    """Under the name that `down` takes: the short one, unless that means something else."""
    name, ours = orphan.name, orphan.name.owner == owner
    short = _is_own_cluster(orphan, owner) and name.slug not in taken
    return Cluster(
        name=name.slug if short else name.name_on_cloud,
        status=Status.ORPHAN,
        infra=orphan.infra,
        num_nodes=orphan.num_nodes,
        hourly_cost=round(orphan.hourly_cost, 6),
        name_on_cloud=name.name_on_cloud,
        reason=orphan.contents,
        owner=None if ours else name.owner,
    )

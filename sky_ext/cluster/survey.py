"""`status --refresh`: one listing per account refreshes its records and finds its orphans."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from sky_ext import errors, names, parallel
from sky_ext.cluster import access, orphans, overview, refresh, stored
from sky_ext.cluster.overview import Cluster
from sky_ext.config import reader as config_file
from sky_ext.events import Notice, Report, Step
from sky_ext.remote.connection import Agent
from sky_ext.state import database
from sky_ext.state.records import Record, Status

_GPU_USE = (
    "nvidia-smi --query-gpu=name,utilization.gpu,memory.used,memory.total "
    "--format=csv,noheader,nounits"
)


def run(
    records: Sequence[Record], patterns: Sequence[str], all_owners: bool, report: Report
) -> list[Cluster]:
    """Refresh the records, and return the orphans that the patterns select."""
    config, known = config_file.load(), orphans.recorded()
    searching = not patterns or bool(set(patterns) - {record.name for record in records})
    clouds = {record.cloud for record in records}
    clouds.update(orphans.clouds_to_search(config) if searching else ())
    report(Step("Asking the clouds"))

    def ask(cloud: str) -> list[orphans.Orphan]:
        own = [record for record in records if record.cloud == cloud]
        listing = refresh.many(own, cloud, config, report)
        try:
            if isinstance(listing, errors.SkyExtError):
                raise listing
            return orphans.in_listing(listing, known) if searching else []
        except (errors.CloudError, errors.PluginError, errors.UsageError) as error:
            if searching and not orphans.is_unused(error):
                report(Notice(f"Could not look for orphans on {cloud}: {error.message}", True))
            return []

    found = [each for some in parallel.map_all(ask, sorted(clouds)) for each in some]
    meanings = Counter(each.name.slug for each in found if _is_own_cluster(each, config.owner))
    taken = {record.name for record in database.clusters()}
    taken.update(slug for slug, count in meanings.items() if count > 1)
    rows = [_describe(each, config.owner, taken) for each in found]
    slugs = [
        pattern if overview.is_wildcard(pattern) else names.slug(pattern) for pattern in patterns
    ]
    return [
        row
        for row in rows
        if (all_owners or not row.owner)
        and (overview.selects(slugs, row.name) or row.name_on_cloud in patterns)
    ]


def gpu_use(name: str, report: Report) -> dict[str, list[list[str]]]:
    """By node, for each GPU: its name, percent busy, and MiB used and in all."""

    def ask(agent: Agent) -> list[list[str]]:
        done = agent.call("run", script=_GPU_USE, env={}, timeout=20)
        rows = [line.split(", ") for line in done["output"].splitlines()]
        return [row for row in rows if len(row) == 4 and done["code"] == 0]

    with access.reach(stored.find(name), None, report) as nodes:
        answers = parallel.map_all(ask, nodes.agents)
        return {agent.label: rows for agent, rows in zip(nodes.agents, answers, strict=True)}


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

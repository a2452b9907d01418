"""Reports on clusters: `status`, `cost-report`, and a running account of their GPUs and jobs.

Without a refresh, `status` reads only the state file. With one, a single listing of each account
refreshes its records and finds its orphans.
"""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Generator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import date, datetime, timedelta
from itertools import pairwise
from typing import Any

from sky_ext import errors, names, parallel, waiting
from sky_ext.cluster import fleet, lookup, messages, orphans, reach, refresh
from sky_ext.config import reader
from sky_ext.events import Notice, Report, Step, ignore
from sky_ext.state import locks, machines, managed, rentals, services
from sky_ext.state.jobs import Job
from sky_ext.state.locks import CapacityWait
from sky_ext.state.machines import Owner
from sky_ext.state.records import Rental, Status
from sky_ext.state.summaries import Cluster, Keeper, NodeStatus, Spend

_GPU_USE = (
    "nvidia-smi --query-gpu=name,utilization.gpu,memory.used,memory.total "
    "--format=csv,noheader,nounits"
)

_REFRESH_SECONDS = 30  # The cloud is asked this often about a cluster that does not answer.
_FIRST_WAIT = 3


def status(
    patterns: Sequence[str] = (),
    *,
    refresh: bool = False,
    all_owners: bool = False,
    report: Report = ignore,
) -> list[Cluster]:
    """Return the clusters that these names or wildcards select, or all. A refresh adds orphans."""
    before = now = [each for each in rentals.present() if names.selects(patterns, each.name)]
    unrecorded: list[Cluster] = []
    if refresh or all_owners:
        unrecorded = _ask_clouds(before, patterns, all_owners, report)
        now = [each for each in rentals.present() if names.selects(patterns, each.name)]
    rented = {rental.name for rental in now}
    waiting = [each for each in locks.capacity_waits() if names.selects(patterns, each.name)]
    between_tries = [describe_wait(each) for each in waiting if each.name not in rented]
    clusters = [*map(describe, now), *between_tries, *unrecorded]
    clusters = _with_owners(clusters, patterns)
    known = {rental.name for rental in before}
    known.update(name for each in clusters for name in (each.name, each.name_on_cloud))
    for pattern in patterns:
        if not names.is_wildcard(pattern) and not {pattern, names.slug(pattern)} & known:
            raise lookup.not_found(pattern)
    return clusters


def describe(rental: Rental) -> Cluster:
    """Describe a rental as the API shows it."""
    spent, ran = rental.meter.totals()
    # Until a launch has its answer, assume that the create went through.
    unsure = rental.status is Status.INIT or not (rental.claimed or ran)
    rate = (
        rental.running_cost if unsure and rental.status is not Status.STOPPED else rental.meter.rate
    )
    in_doubt = rental.armed_unconfirmed and rental.status is Status.DEGRADED
    nodes = [
        NodeStatus(
            names.label(rank),
            node.instance_id,
            next((f"{host}:{port}" for host, port in node.login.addresses), None),
            node.internal_ip,
            {port: f"{host}:{outer}" for port, (host, outer) in sorted(node.ports.items())},
        )
        for rank, node in enumerate(rental.nodes if rental.meter.running else ())
    ]
    return Cluster(
        name=rental.name,
        status=rental.status,
        infra=rental.offer.infra,
        num_nodes=rental.num_nodes,
        hourly_cost=0.0 if rental.ended else round(rate, 6),
        name_on_cloud=rental.name_on_cloud,
        machine=rental.offer.machine,
        reason=rental.note if rental.ended else messages.full_reason(rental),
        stale=rental.stale,
        created=rental.created,
        ended=rental.ended,
        spent=round(spent, 6),
        running_seconds=round(ran, 1),
        limits=asdict(rental.armed) if rental.armed and not in_doubt else None,
        nodes=nodes,
        spare=rental.is_race_loser,
        spent_at_most=round(spent + rental.meter.unproven, 6),
    )


def describe_wait(wait: CapacityWait) -> Cluster:
    """Describe a launch that is between its tries, and so holds no machine."""
    reason = messages.of_wait(wait)
    return Cluster(wait.name, Status.INIT, "-", wait.num_nodes, 0.0, "", "", reason, "", wait.since)


def _with_owners(clusters: list[Cluster], patterns: Sequence[str]) -> list[Cluster]:
    """Name each cluster's owner, and add the clusters that the controller has yet to rent.

    Those are listed so that `down --all` ends their requests too.
    """
    held = {each.name: each for each in machines.held() if each.ends_owner}
    listed = {cluster.name for cluster in clusters}
    requested = [
        Cluster(name, Status.INIT, "-", 0, 0.0, "", reason="waiting for a machine")
        for name, machine in held.items()
        if name not in listed and not machine.cancel_requested and names.selects(patterns, name)
    ]
    return [
        _held_for(each, held[each.name].owner) if each.name in held else each
        for each in (*clusters, *requested)
    ]


def _held_for(cluster: Cluster, owner: Owner) -> Cluster:
    return replace(cluster, keeper=owner.title, held_for=keeper_of(owner))


def keeper_of(owner: Owner) -> Keeper:
    """Return a machine's owner by the id or name that users know it by."""
    if owner.runs_jobs:
        submission = managed.submission(int(owner.id))
        return Keeper(owner.kind, submission.name if submission.pool else str(submission.first_job))
    if owner.kind == "service":
        names_by_id = {each.id: each.name for each in services.every()}
        return Keeper(owner.kind, names_by_id.get(owner.id, owner.id))
    return Keeper(owner.kind, owner.id)


def _ask_clouds(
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
    rows = [_describe_orphan(each, config.owner, taken) for each in found]
    if not (all_owners or patterns):
        _mention_other_owners([each for each in found if each.name.owner != config.owner], report)
    slugs = [pattern if names.is_wildcard(pattern) else names.slug(pattern) for pattern in patterns]
    return [
        row
        for row in rows
        if (all_owners or not row.owner)
        and (names.selects(slugs, row.name) or row.name_on_cloud in patterns)
    ]


def _mention_other_owners(others: list[orphans.Orphan], report: Report) -> None:
    """Warn of other owners' orphans that bill: they may be the user's, from another home."""
    if billing := [each for each in others if each.hourly_cost or each.is_running]:
        places = ", ".join(sorted({each.cloud.title for each in billing}))
        text = (
            f"Other owners' sky-ext machines or disks are billing on your {places} account, at "
            f"${sum(each.hourly_cost for each in billing):.2f}/h, which the total leaves out. "
            "`sky-ext status --all-owners` lists them."
        )
        report(Notice(text, warning=True))


def _describe_orphan(orphan: orphans.Orphan, owner: str, taken: set[str]) -> Cluster:
    """Describe an orphan under the name that `down` takes: the short one, unless it is taken."""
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


def _is_own_cluster(orphan: orphans.Orphan, owner: str) -> bool:
    return orphan.is_cluster and orphan.name.owner == owner


def cost_report(days: float | None = None) -> list[Cluster]:
    """Return the present clusters, then those that ended within `days`, newest first."""
    past = rentals.history(0.0 if days is None else time.time() - days * 86400)
    billed = [rental for rental in reversed(past) if rental.meter.ran]
    return [describe(rental) for rental in (*rentals.present(), *billed)]


def spending(days: float | None = None) -> list[Spend]:
    """Return the daily spend of the clusters that `cost_report` lists, oldest first."""
    past = rentals.history(0.0 if days is None else time.time() - days * 86400)
    found = [
        Spend(
            day.isoformat(),
            each.name,
            each.offer.cloud,
            each.purpose or each.name,
            each.labels,
            cost,
        )
        for each in (*past, *rentals.present())
        for day, cost in _by_day(each).items()
        if cost > 0
    ]
    return sorted(found, key=lambda each: each.day)


def _by_day(rental: Rental) -> Mapping[date, float]:
    """Spread a rental's spend over days, evenly between each two marks of its meter.

    A rental of the first release has no marks.
    """
    meter = rental.meter
    total = meter.totals()[0]
    marks = [(at, min(spent, total)) for at, spent in meter.marks]
    end = rental.ended or meter.now()
    days: dict[date, float] = defaultdict(float)
    for (start, before), (stop, after) in pairwise([(rental.created, 0.0), *marks, (end, total)]):
        day, left = date.fromtimestamp(start), after - before
        while (midnight := _end_of(day)) < stop:
            part = left * (midnight - start) / (stop - start)
            days[day] += part
            day, left, start = day + timedelta(1), left - part, midnight
        days[day] += left
    return days


def _end_of(day: date) -> float:
    return datetime.combine(day + timedelta(1), datetime.min.time()).timestamp()


@dataclass(frozen=True)
class GpuSample:
    """One measurement over all GPUs of a node."""

    at: float
    percent: float
    used_mib: int
    total_mib: int


@dataclass(frozen=True)
class ClusterUse:
    """What a cluster's GPUs and jobs are doing."""

    cluster: Cluster  # Its `spent` and `running_seconds` are the head's, if the head counts them.
    # Each node's samples are oldest first.
    gpus: dict[str, list[GpuSample]] = field(default_factory=dict)
    jobs: tuple[Job, ...] = ()  # These have not ended.
    idle_seconds: float | None = None  # This is known only where limits are armed.
    problem: str = ""  # This says why a node is missing here.


def gpu_use(name: str, *, report: Report = ignore) -> dict[str, list[list[str]]]:
    """Return, by node, each GPU's name, percent busy, MiB used and MiB in all."""
    use = {}
    with reach.reach(lookup.find(name), None, report) as nodes:
        answers = nodes.call_all("run", script=_GPU_USE, env={}, timeout=20)
        for agent, done in zip(nodes.agents, answers, strict=True):
            rows = [line.split(", ") for line in done["output"].splitlines()]
            use[agent.label] = [row for row in rows if len(row) == 4 and done["code"] == 0]
    return use


def watch(
    patterns: Sequence[str] = (), interval: float = 2.0
) -> Generator[list[ClusterUse], None, None]:
    """Yield the selected clusters every `interval` seconds. A silent one delays no other.

    Watching is not activity, so the clusters still reach their idle limits.
    """
    watchers: dict[str, _Watcher] = {}
    every, patience = status(patterns), max(interval, _FIRST_WAIT)
    try:
        while True:
            up = {each.name_on_cloud: each for each in every if each.nodes and not each.spare}
            for name in watchers.keys() - up.keys():
                watchers.pop(name).close()
            for name, cluster in up.items():
                watchers.setdefault(name, _Watcher(cluster.name, interval)).begin(cluster)
            began = time.monotonic()
            for _ in waiting.poll(patience, 0.02, 0.1):
                if all(each.asking.done() for each in watchers.values()):
                    break
            found = {name: each.latest(up[name]) for name, each in watchers.items()}
            yield [found.get(each.name_on_cloud) or ClusterUse(each) for each in every]
            waiting.sleep(began + interval - time.monotonic())
            every = [each for each in status() if names.selects(patterns, each.name)]
            patience = interval
    finally:
        for watcher in watchers.values():
            watcher.close()


class _Watcher:
    """Keeps the connections to one cluster, and asks it in the background."""

    asking: parallel.Started[ClusterUse]

    def __init__(self, name: str, interval: float) -> None:
        self._interval = interval
        self._connection = reach.HeadConnection(name, _REFRESH_SECONDS)
        self._began = 0.0

    def begin(self, cluster: Cluster) -> None:
        """Start asking the cluster, unless the last question is still open."""
        if not self._began or self.asking.done():
            self._began = time.monotonic()
            self.asking = parallel.Started(lambda: self._ask(cluster))

    def latest(self, cluster: Cluster) -> ClusterUse:
        """Return the cluster's answer, or why there is none."""
        if not self.asking.done():
            return ClusterUse(cluster, problem="waiting for its nodes to answer")
        try:
            return self.asking.result()
        except errors.SkyExtError as error:
            self.close()
            return ClusterUse(cluster, problem=error.message.rstrip("."))

    def close(self) -> None:
        self._connection.close()

    def _ask(self, cluster: Cluster) -> ClusterUse:
        """Ask the nodes for their usage."""
        if not (rental := rentals.cluster(cluster.name)) or not rental.claimed:
            return ClusterUse(cluster)
        with self._connection.nodes() as nodes:
            failures = nodes.connect()
            labels = [agent.label for agent in nodes.agents]
            answers = nodes.call_all("usage", max_age=self._interval / 2)
        use = _combined(cluster, dict(zip(labels, answers, strict=True)))
        return replace(use, problem=fleet.describe(failures) if failures else "")


def _combined(cluster: Cluster, answers: dict[str, Any]) -> ClusterUse:
    """Combine the nodes' answers, with their times moved to this computer's clock."""
    now, head = time.time(), answers.get("head", {})
    if ledger := head.get("ledger"):
        cluster = replace(cluster, spent=ledger["spent"], running_seconds=ledger["ran"])
    gpus = {
        node: [GpuSample(now - age, *rest) for age, *rest in said["samples"]]
        for node, said in answers.items()
    }
    jobs = [Job.from_json(job) for job in head.get("jobs", ())]
    skew = now - head.get("now", now)
    jobs = [replace(job, started=job.started and job.started + skew) for job in jobs]
    idle = [said["idle"] for said in answers.values() if said["idle"] is not None]
    return ClusterUse(cluster, gpus, tuple(jobs), min(idle, default=None))

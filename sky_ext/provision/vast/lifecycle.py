"""Starts, stops, watches and destroys a cluster's instances."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from sky_ext import names, parallel, waiting
from sky_ext.errors import (
    BadHost,
    CloudError,
    InvalidRequest,
    OfferUnavailable,
    TeardownIncomplete,
    WaitTimeout,
)
from sky_ext.provision.contract import Progress
from sky_ext.provision.instances import (
    CloudCluster,
    ClusterInfo,
    InstanceState,
    InstanceStatus,
    ProviderConfig,
    ProvisionConfig,
    ProvisionRecord,
)
from sky_ext.provision.vast import listings, nodes, refusals, renting, search_cache
from sky_ext.provision.vast.api import VastApi
from sky_ext.provision.vast.nodes import Node
from sky_ext.provision.vast.settings import Settings

ONSTART_LIMIT = 4000  # the lowest of the limits that Vast's documents give
LISTING_GRACE = 5.0  # for a new instance to appear in the list
TERMINATE_SECONDS = 120.0

_AT_REST = (InstanceState.STOPPED, InstanceState.PREEMPTED)
_RESUMABLE = (*_AT_REST, InstanceState.STOPPING, InstanceState.HALTED)


def bootstrap_instances(
    region: str, cluster_name_on_cloud: str, config: ProvisionConfig
) -> ProvisionConfig:
    """An instance needs nothing else on the account, so this only checks what Vast will be sent."""
    length = len(config.node_config["create"]["onstart"])
    if length > ONSTART_LIMIT:
        raise InvalidRequest(
            f"The boot script has {length} characters, and Vast.ai takes {ONSTART_LIMIT}.",
            "Undo any additions to the boot script.",
        )
    return config


def run_instances(
    region: str, cluster_name: str, cluster_name_on_cloud: str, config: ProvisionConfig
) -> ProvisionRecord:
    api = VastApi()
    ids: dict[int, int] = {}
    resumed, created = [], []
    for node in nodes.of_cluster(api, cluster_name_on_cloud):
        if node.state is InstanceState.DELETING:
            continue
        if node.rank in ids and config.create_missing:
            renting.discard(api, node.id)  # the twin from a create that landed late
            continue
        ids.setdefault(node.rank, node.id)
        if node.state in _RESUMABLE or node.start_is_queued:
            _resume(api, node)
            resumed.append(str(node.id))
    if config.create_missing:
        # One at a time: Vast takes a create every few seconds, and the first failure ends it.
        for rank in range(config.count):
            if rank not in ids:
                ids[rank] = renting.rent(api, cluster_name_on_cloud, rank, config)
                created.append(str(ids[rank]))
            # The boot script writes the key too, but Vast rewrites that file after some hours.
            api.attach_key(ids[rank], config.node_config["public_key"])
    head = str(ids[0]) if 0 in ids else None
    return ProvisionRecord(head, tuple(created), tuple(resumed))


def _resume(api: VastApi, node: Node) -> None:
    if node.marked_stopped:
        api.relabel(node.id, node.name)
    try:
        api.start(node.id)
    except refusals.StartQueued as refusal:
        taken = f"Another renter has the GPU of {node.title}. {refusal.message}"
        try:
            _stop(api, node)
        except CloudError as error:
            raise CloudError(
                f"{taken} The start is still queued, and may begin billing later. {error.message}",
                "Run `sky-ext stop` for this cluster to cancel it.",
            ) from error
        raise OfferUnavailable(
            f"{taken} The queued start was cancelled, so it stays stopped.",
            "Start it again later; its disk is kept.",
        ) from refusal


def wait_instances(
    region: str,
    cluster_name_on_cloud: str,
    state: InstanceState,
    provider_config: ProviderConfig,
    timeout: float,
    progress: Progress,
) -> None:
    api = VastApi()
    began = time.monotonic()
    seen: dict[int, set[str | None]] = defaultdict(set)
    late: list[str] = []
    for _ in waiting.poll(timeout):
        found = nodes.of_cluster(api, cluster_name_on_cloud)
        progress(_statuses(found))
        if state is InstanceState.STOPPED:
            behind = [node for node in found if node.state not in _AT_REST]
            missing = []
        else:
            for node in found:
                _check_alive(node, seen[node.rank])
                seen[node.rank].add(node.row.get("actual_status"))
            behind = [node for node in found if node.state is not state or not node.info.ssh]
            missing = sorted(set(range(provider_config["count"])) - {node.rank for node in found})
        for rank in missing:
            if seen[rank] or time.monotonic() - began > LISTING_GRACE:
                raise BadHost(f"The {names.label(rank)} instance has vanished from Vast.ai.")
        late = [f"{node.title} is {node.reason}" for node in behind]
        late += [f"{names.label(rank)} is not listed" for rank in missing]
        if not late:
            return
    raise WaitTimeout(f"Not {state.value} on Vast.ai after {timeout:g} s: {'; '.join(late)}.")


def _check_alive(node: Node, earlier: set[str | None]) -> None:
    if node.state is InstanceState.RUNNING or node.state is InstanceState.PENDING:
        return
    if node.failure:
        raise node.failure
    # `exited` is also how a resumed instance reads at first, so only a return to it is a crash.
    crashed = node.state is InstanceState.HALTED and bool(earlier - set(nodes.EXITED))
    if node.state is InstanceState.PREEMPTED:
        raise OfferUnavailable(f"On Vast.ai, {node.title} was outbid before it was ready.")
    if crashed or node.state in (InstanceState.FAILED, InstanceState.DELETING, *_AT_REST):
        raise BadHost(f"Vast.ai gave up on {node.title}: it is {node.reason}.")


def query_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig
) -> dict[str, InstanceStatus]:
    return _statuses(nodes.of_cluster(VastApi(), cluster_name_on_cloud))


def get_cluster_info(
    region: str, cluster_name_on_cloud: str, provider_config: ProviderConfig
) -> ClusterInfo:
    found = nodes.of_cluster(VastApi(), cluster_name_on_cloud)
    return ClusterInfo(tuple(n.info for n in found if n.state is not InstanceState.DELETING))


def list_clusters(settings: Settings) -> list[CloudCluster]:
    clusters: dict[str, list[Node]] = defaultdict(list)
    for node in nodes.on_account(VastApi()):
        clusters[node.cluster].append(node)
    return [
        CloudCluster(
            name,
            listings.country(found[0].row.get("geolocation")),
            {"count": found[-1].rank + 1},
            _statuses(found),
        )
        for name, found in clusters.items()
    ]


def stop_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
) -> None:
    """Nodes at rest are told too, which cancels a queued start or an outbid node's return."""
    api = VastApi()
    found = nodes.of_cluster(api, cluster_name_on_cloud, worker_only)
    for outcome in parallel.attempt_all(lambda node: _stop(api, node), found):
        if isinstance(outcome, Exception):
            raise outcome
    search_cache.expire()


def _stop(api: VastApi, node: Node) -> None:
    with suppress(refusals.InstanceGone):
        api.stop(node.id)
        if node.is_bid:
            api.relabel(node.id, node.name + nodes.STOPPED_MARK)


def terminate_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
) -> None:
    api = VastApi()
    asked: set[int] = set()
    refused: dict[int, str] = {}
    left: list[Node] = []
    for _ in waiting.poll(TERMINATE_SECONDS):
        left = nodes.of_cluster(api, cluster_name_on_cloud, worker_only)
        if all(node.id in refused for node in left):
            break
        new = [node.id for node in left if node.id not in asked]
        asked.update(new)
        for instance_id, outcome in zip(new, parallel.attempt_all(api.destroy, new), strict=True):
            if isinstance(outcome, CloudError):
                refused[instance_id] = outcome.message
            elif isinstance(outcome, Exception):
                raise outcome
    if asked:
        search_cache.expire()  # their offers are back on the market
    if left:
        raise _incomplete(left, refused)


def _incomplete(left: Sequence[Node], refused: dict[int, str]) -> TeardownIncomplete:
    lines = []
    for node in left:
        rate = "rate unknown" if node.hourly_cost is None else f"${node.hourly_cost:.2f}/h"
        cause = refused.get(node.id, "Vast.ai accepted the delete, but still lists it.")
        lines.append(f"  {node.name} (instance {node.id}, {rate}): {cause}")
    return TeardownIncomplete(
        "\n".join(["Still on Vast.ai, and billing:", *lines]),
        "Run `sky-ext down` again, or destroy them in the Vast.ai console.",
    )


def read_console(instance_id: str, provider_config: ProviderConfig) -> str:
    return VastApi().logs(int(instance_id))


def _statuses(found: Sequence[Node]) -> dict[str, InstanceStatus]:
    return {str(node.id): node.status for node in found}

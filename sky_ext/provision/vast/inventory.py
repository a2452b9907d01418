"""The instances that any user of this program launched on the account."""

from __future__ import annotations

import math
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field

from sky_ext import waiting
from sky_ext.provision import kit
from sky_ext.provision.instances import CloudCluster
from sky_ext.provision.vast import listings, nodes, pacing
from sky_ext.provision.vast.api import VastApi
from sky_ext.provision.vast.settings import Settings


@dataclass
class _Latest:
    """This process's last listing of an account. Times are on the monotonic clock."""

    found: list[nodes.Instance] = field(default_factory=list)
    asked: float = -math.inf
    next_turn: float = -math.inf


_lock = threading.Lock()
_latest: defaultdict[tuple[str, str], _Latest] = defaultdict(_Latest)


def on_account(api: VastApi) -> list[nodes.Instance]:
    asked = time.monotonic()
    found = [node for row in api.instances() if (node := nodes.read(row))]
    found.sort(key=lambda node: (node.rank, int(node.id)))
    with _lock:
        _latest[api.url, api.key.value] = _Latest(found, asked, _next_turn())
    return found


def newer_than(api: VastApi, since: float) -> list[nodes.Instance]:
    """For polls. Vast allows a listing a second, so all of this process's waits share it."""
    while True:
        with _lock:
            latest = _latest[api.url, api.key.value]
            if latest.asked > since:
                return latest.found
            if (left := latest.next_turn - time.monotonic()) <= 0:
                latest.next_turn = _next_turn()
                break
        waiting.sleep(min(left, 0.1))
    return on_account(api)


def outdated(api: VastApi) -> None:
    """After a create or a start, which the last listing cannot show."""
    with _lock:
        _latest[api.url, api.key.value].asked = -math.inf


def _next_turn() -> float:
    return time.monotonic() + pacing.GAPS["list"]


def list_clusters(settings: Settings) -> list[CloudCluster]:
    return [
        CloudCluster(
            name,
            listings.country(found[0].row.get("geolocation")),
            {"count": found[-1].rank + 1},
            kit.statuses(found),
        )
        for name, found in kit.by_cluster(on_account(VastApi())).items()
    ]

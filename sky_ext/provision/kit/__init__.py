"""The lifecycle that clouds share. docs/plugins.md builds a cloud on it.

A cloud subclasses `Primitives`, and exports those functions of `Lifecycle(ItsPrimitives)` that
fit it. `create_once` and `delete_and_confirm` serve for networks, volumes and the like too.

Every cloud uses the same file name for the same job, and has only the files that it needs. A
job of a few lines may stay in the first or in lifecycle.py.

    __init__.py      the contract's names, `CAPABILITIES` and `TEMPLATE`
    settings.py      its section of config.yaml
    credentials.py   finds the key
    account.py       `check_credentials`, `get_account`
    api.py           the wire: requests, paging, retries
    kinds.py         the kinds of resource, where there are many
    refusals.py      the cloud's error replies, typed by the launcher's next move
    nodes.py         reads the cloud's description of a machine into a `Node`
    inventory.py     finds what the account holds; `list_clusters`
    bootstrap.py     `bootstrap_instances`: what nodes need around them
    lifecycle.py     its `Primitives`; `read_console`
    boot.py          `node_setup`
    halt.py          runs on a node, to stop or delete it
    offers.py        `list_offers`, `catalog_offers`
    catalog.py       the price snapshot; `fetch_catalog`
    volumes.py       the volume functions
"""

from sky_ext.provision.kit.api import session
from sky_ext.provision.kit.catalog import read_snapshot, write_snapshot
from sky_ext.provision.kit.create import create_once
from sky_ext.provision.kit.delete import Doomed, delete_and_confirm
from sky_ext.provision.kit.lifecycle import Lifecycle
from sky_ext.provision.kit.primitives import (
    AT_REST,
    Dead,
    Node,
    Outlook,
    Pause,
    Primitives,
    Ready,
    Waiting,
    by_cluster,
    identify,
    statuses,
)

__all__ = [
    "AT_REST",
    "Dead",
    "Doomed",
    "Lifecycle",
    "Node",
    "Outlook",
    "Pause",
    "Primitives",
    "Ready",
    "Waiting",
    "by_cluster",
    "create_once",
    "delete_and_confirm",
    "identify",
    "read_snapshot",
    "session",
    "statuses",
    "write_snapshot",
]

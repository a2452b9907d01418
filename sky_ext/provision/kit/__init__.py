"""What clouds share: the lifecycle, the API client and the catalog. See docs/plugins.md.

A cloud subclasses `Primitives`, and exports the functions of `Lifecycle(ItsPrimitives)`. Each part
of the kit can also be used alone.

Every cloud uses the same file name for the same job, and has only the files that it needs.

    __init__.py      the contract's names, `CAPABILITIES` and `TEMPLATE`
    account.py       `Settings`, `get_account`, `check_credentials`, and what the account may do
    api.py           the key, the requests, and errors typed by the launcher's next move
    credentials.py   logging in, where that takes more than a key
    catalog.py       what the cloud sells, where and at what price; `fetch_catalog`
    offers.py        `list_offers`, `catalog_offers`
    nodes.py         the cloud's machines as `Node`s; `list_clusters`
    lifecycle.py     its `Primitives`, `node_setup`, `read_console`
    bootstrap.py     networks and firewalls, where nodes need them; `open_ports`
    volumes.py       the volume functions
    halt.py          runs on a node, to stop or delete it
"""

from sky_ext.provision.kit.api import (
    ErrorReply,
    Forbidden,
    HttpApi,
    Key,
    NotFound,
    Page,
    PartialListing,
    Refused,
    checked_key,
    endpoint,
    find_key,
    http_error,
    json_object,
    list_pages,
    proxy_page,
    seconds,
    session,
    try_later,
    unreachable,
)
from sky_ext.provision.kit.catalog import (
    HOURS_A_MONTH,
    MachineType,
    dated,
    number,
    offers_from_rows,
    offers_of_places,
    read_snapshot,
    row_price,
    write_snapshot,
)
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
    cluster_of,
    identify,
    statuses,
)

__all__ = [
    "AT_REST",
    "HOURS_A_MONTH",
    "Dead",
    "Doomed",
    "ErrorReply",
    "Forbidden",
    "HttpApi",
    "Key",
    "Lifecycle",
    "MachineType",
    "Node",
    "NotFound",
    "Outlook",
    "Page",
    "PartialListing",
    "Pause",
    "Primitives",
    "Ready",
    "Refused",
    "Waiting",
    "by_cluster",
    "checked_key",
    "cluster_of",
    "create_once",
    "dated",
    "delete_and_confirm",
    "endpoint",
    "find_key",
    "http_error",
    "identify",
    "json_object",
    "list_pages",
    "number",
    "offers_from_rows",
    "offers_of_places",
    "proxy_page",
    "read_snapshot",
    "row_price",
    "seconds",
    "session",
    "statuses",
    "try_later",
    "unreachable",
    "write_snapshot",
]

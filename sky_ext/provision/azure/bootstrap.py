"""What a cluster's VMs need first: a resource group, a network, a firewall, an availability set."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

from sky_ext import parallel, waiting
from sky_ext.errors import CloudError, InvalidRequest, WaitTimeout
from sky_ext.provision.azure.api import (
    AVAILABILITY_SET,
    FIREWALL,
    GROUP,
    NETWORK,
    POLL_GAP,
    RULE,
    VM,
    Json,
    Kind,
    load_ahead,
)
from sky_ext.provision.azure.nodes import Cluster
from sky_ext.provision.instances import ProviderConfig, ProvisionConfig

TIMEOUT = 600.0
MOST_LABELS = 45  # Azure takes 50 tags, and five are ours
RULE_NAME = "sky-ext"


def bootstrap_instances(
    region: str, cluster_name_on_cloud: str, config: ProvisionConfig
) -> ProvisionConfig:
    """Create the group, the firewall, the network and the set, unless they exist."""
    if not config.create_missing:
        return config  # A resume must not rebuild what somebody has deleted.
    node = config.node_config
    _check_labels(node["labels"])
    cluster = Cluster(cluster_name_on_cloud, config.provider_config)
    load_ahead(GROUP, NETWORK, VM)
    common = {"location": region, "tags": {**node["labels"], **node["tags"]}}
    if cluster.owns_group:
        _ensure_group(cluster, common)

    def firewall() -> None:
        rules = [{"name": RULE_NAME, "properties": _rule(node["ports"], 1000)}]
        body = {**common, "properties": {"securityRules": rules}}
        if not _ensure(cluster, FIREWALL, _firewall_name(cluster), body):
            open_ports(cluster.name, node["ports"], cluster.provider)

    def network() -> None:
        if body := node["network"]:
            _ensure(cluster, NETWORK, f"{cluster.name}-net", {**common, **body})

    def availability_set() -> None:
        if body := node["availability_set"]:
            _ensure(cluster, AVAILABILITY_SET, f"{cluster.name}-set", {**common, **body})

    parallel.map_all(lambda step: step(), (firewall, network, availability_set))
    return config


def open_ports(
    cluster_name_on_cloud: str, ports: Sequence[int], provider_config: ProviderConfig
) -> None:
    """Rewrite our one rule, since a PUT of the whole firewall would drop others' rules."""
    cluster = Cluster(cluster_name_on_cloud, provider_config)
    name = _firewall_name(cluster)
    firewall = cluster.api.get(FIREWALL, cluster.group, name)
    if firewall is None:
        raise CloudError(f"The {FIREWALL.title} {name} is gone.", "Launch a new cluster.")
    rules = _rules(firewall)
    ours = rules.pop(RULE_NAME, {})
    opened = _ports(ours)
    if opened.issuperset(ports):
        return
    taken = {rule["priority"] for rule in rules.values() if rule["direction"] == "Inbound"}
    priority = ours.get("priority") or next(n for n in itertools.count(1000) if n not in taken)
    # The user may have narrowed who can connect.
    sources = {
        key: value for key, value in ours.items() if key.startswith("sourceAddress") and value
    }
    body = {"properties": _rule({22, *opened, *ports}, priority, sources)}
    reply = cluster.api.put(RULE, cluster.group, name, RULE_NAME, body=body)
    cluster.api.finish(reply, "opening the ports", TIMEOUT)


def opened_ports(cluster: Cluster) -> list[int]:
    """Read the open ports from the firewall, which alone knows of those opened later."""
    firewall = cluster.api.get(FIREWALL, cluster.group, _firewall_name(cluster))
    ours = _rules(firewall).get(RULE_NAME, {}) if firewall else {}
    return sorted(_ports(ours) - {22})


def _rules(firewall: Json) -> dict[str, Json]:
    return {rule["name"]: rule["properties"] for rule in firewall["properties"]["securityRules"]}


def _firewall_name(cluster: Cluster) -> str:
    return f"{cluster.name}-nsg"


def _rule(ports: Iterable[int], priority: int, sources: Json | None = None) -> Json:
    return {
        "priority": priority,
        "direction": "Inbound",
        "access": "Allow",
        "protocol": "Tcp",
        **(sources or {"sourceAddressPrefix": "*"}),
        "sourcePortRange": "*",
        "destinationAddressPrefix": "*",
        "destinationPortRanges": _ranges(ports),
    }


def _ranges(ports: Iterable[int]) -> list[str]:
    """Write ports as Azure's ranges, such as "8000-8002"."""
    runs = itertools.groupby(enumerate(sorted(set(ports))), lambda pair: pair[1] - pair[0])
    spans = [[port for _, port in run] for _, run in runs]
    return [f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans]


def _ports(rule: Json) -> set[int]:
    ends = [each.split("-") for each in rule.get("destinationPortRanges") or []]
    return {port for end in ends for port in range(int(end[0]), int(end[-1]) + 1)}


def _check_labels(labels: Mapping[str, str]) -> None:
    """Raise if Azure would refuse a label as a tag."""
    hint = "Change `resources.labels`."
    if len(labels) > MOST_LABELS:
        raise InvalidRequest(f"Azure has room for {MOST_LABELS} labels, not {len(labels)}.", hint)
    keys = [key.lower() for key in labels]
    for key, value in labels.items():
        faults = {
            r"holds one of < > % & \ ? /": bool(set(key) & set("<>%&\\?/")),
            "is longer than 512 characters": len(key) > 512,
            "has a value longer than 256 characters": len(value) > 256,
            "differs from another only in letter case": keys.count(key.lower()) > 1,
            "starts with sky-ext-, like our own tags": key.lower().startswith("sky-ext-"),
        }
        if fault := next(filter(faults.get, faults), None):
            raise InvalidRequest(f"The label {key!r} cannot be an Azure tag: it {fault}.", hint)


def _ensure_group(cluster: Cluster, body: Json) -> None:
    """Create the cluster's group, after waiting for any earlier one to be deleted."""
    for _ in waiting.poll(TIMEOUT, longest=POLL_GAP):
        group = cluster.api.get(GROUP, cluster.group)
        if group is None:
            cluster.api.put(GROUP, cluster.group, body=body)
            return
        if group["properties"]["provisioningState"] != "Deleting":
            return
    raise WaitTimeout(f"Azure is still deleting the earlier resource group {cluster.group}.")


def _ensure(cluster: Cluster, kind: Kind, name: str, body: Json) -> bool:
    """Create a resource unless it exists, and say whether it was created.

    One that exists is left alone, since a PUT replaces the whole.
    """
    api, what = cluster.api, f"creating the {kind.title} {name}"
    for _ in waiting.poll(TIMEOUT, longest=POLL_GAP):
        found = api.get(kind, cluster.group, name)
        state = found["properties"].get("provisioningState", "Succeeded") if found else None
        if state == "Succeeded":
            return False
        if state in (None, "Failed"):
            api.finish(api.put(kind, cluster.group, name, body=body), what, TIMEOUT)
            return True
    raise WaitTimeout(f"Azure did not finish {what} in {TIMEOUT:g} s.")

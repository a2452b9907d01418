"""The subnet, and a firewall per cluster. Without one, Nebius opens every port to the world."""

from __future__ import annotations

from collections.abc import Sequence

from sky_ext.errors import CloudError, RegionUnavailable, Unsupported
from sky_ext.provision.instances import ProviderConfig
from sky_ext.provision.nebius import kinds
from sky_ext.provision.nebius.api import NebiusApi
from sky_ext.provision.nebius.kinds import Json, dig, id_of, name_of

PORTS_PER_RULE = 8
MAX_PORTS = 128  # ours: each rule is a call to make and a call to delete
ANYWHERE = ["0.0.0.0/0"]


def check_ports(ports: Sequence[int]) -> None:
    if len(ports) > MAX_PORTS:
        raise Unsupported(
            f"Nebius's firewall has no port ranges, so at most {MAX_PORTS} ports can be opened, "
            f"not {len(ports)}.",
            "Ask for fewer. The nodes reach each other on every port in any case.",
        )


def subnet(api: NebiusApi, provider: ProviderConfig) -> Json:
    listed = api.list_all(kinds.SUBNET, parent_id=provider["project_id"])
    if wanted := provider.get("subnet"):
        fitting = [each for each in listed if wanted in (id_of(each), name_of(each))]
    else:
        defaults = [each for each in listed if name_of(each).startswith("default-subnet")]
        fitting = defaults or (listed if len(listed) == 1 else [])
    if not fitting:
        raise RegionUnavailable(
            f"The Nebius project {provider['project_id']} has no "
            f"{f'subnet {wanted!r}' if wanted else 'default subnet'}.",
            f"Set nebius.subnet to one of its own: {', '.join(map(name_of, listed)) or 'none'}.",
        )
    return fitting[0]


def firewall(api: NebiusApi, name: str, provider: ProviderConfig, network_id: str) -> str:
    """Let in SSH, the task's ports and the cluster's own nodes. What no rule allows is denied."""
    group = api.ensure(kinds.FIREWALL, provider["project_id"], name, {"network_id": network_id})
    fixed: dict[str, Json] = {
        "peers": {"protocol": "ANY", "ingress": {"source_security_group_id": group}},
        "out": {"protocol": "ANY", "egress": {"destination_cidrs": ANYWHERE}},
    }
    _add_rules(api, name, group, [22, *provider["ports"]], fixed)
    return group


def open_ports(
    cluster_name_on_cloud: str, ports: Sequence[int], provider_config: ProviderConfig
) -> None:
    check_ports(ports)
    api = NebiusApi.of(provider_config)
    group = api.find(kinds.FIREWALL, provider_config["project_id"], cluster_name_on_cloud)
    if group is None:
        raise CloudError(
            f"The Nebius security group {cluster_name_on_cloud} is gone.",
            "Take the cluster down and launch it again.",
        )
    _add_rules(api, cluster_name_on_cloud, id_of(group), ports, {})


def opened(rules: Sequence[Json]) -> set[int]:
    return {port for r in rules for port in dig(r, "spec", "ingress", "destination_ports") or ()}


def _add_rules(
    api: NebiusApi, name: str, group: str, ports: Sequence[int], fixed: dict[str, Json]
) -> None:
    rules = api.list_all(kinds.RULE, parent_id=group)
    closed = sorted(set(ports) - opened(rules))
    wanted = dict(fixed)
    for start in range(0, len(closed), PORTS_PER_RULE):
        some = closed[start : start + PORTS_PER_RULE]
        ingress = {"source_cidrs": ANYWHERE, "destination_ports": some}
        wanted[f"tcp-{some[0]}"] = {"protocol": "TCP", "ingress": ingress}
    present = set(map(name_of, rules))
    # One at a time: overlapping operations on a group may abort each other.
    for suffix, spec in wanted.items():
        if (rule := f"{name}-{suffix}") not in present:
            api.create(kinds.RULE, {"parent_id": group, "name": rule}, {"access": "ALLOW", **spec})

"""Deleting a cluster: its whole group or, in the user's group, only what carries its name."""

from __future__ import annotations

from sky_ext import parallel, waiting
from sky_ext.errors import Cancelled, CloudError, SkyExtError, TeardownIncomplete
from sky_ext.provision.azure.api import (
    ADDRESS,
    AVAILABILITY_SET,
    DISK,
    FIREWALL,
    GROUP,
    NETWORK,
    NIC,
    VM,
    Kind,
)
from sky_ext.provision.azure.cluster import Cluster, Vm
from sky_ext.provision.instances import ProviderConfig
from sky_ext.provision.retry import Transient

TIMEOUT = 900.0
CONFIRM_TIMEOUT = 30.0  # listings can trail a finished delete
# Each stage holds on to those after it.
STAGES = ((VM,), (NIC, DISK, AVAILABILITY_SET), (ADDRESS, FIREWALL, NETWORK))

Thing = tuple[Kind, str]


def terminate_instances(
    cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
) -> None:
    cluster = Cluster(cluster_name_on_cloud, provider_config)
    causes: dict[Thing, str] = {}
    if cluster.owns_group and not worker_only:
        try:
            return _delete_group(cluster)
        except CloudError as error:
            # One lock keeps the whole group. End as much of the bill as Azure lets us.
            causes[GROUP, cluster.group] = error.message
    for stage in STAGES:
        causes |= _delete_all(cluster, _find(cluster, stage, worker_only))
    if survivors := _confirm(cluster, worker_only, patient=not causes):
        raise _incomplete(cluster, survivors, causes)
    return None


def _delete_group(cluster: Cluster) -> None:
    api = cluster.api
    reply = api.act(
        GROUP, "delete", cluster.group, force_deletion_types="Microsoft.Compute/virtualMachines"
    )
    if reply is None:
        return
    api.finish(reply, f"deleting the group {cluster.group}", TIMEOUT)
    for _ in waiting.poll(CONFIRM_TIMEOUT):
        if api.get(GROUP, cluster.group) is None:
            return
    raise Transient("Azure still lists it.")


def _find(cluster: Cluster, kinds: tuple[Kind, ...], worker_only: bool) -> list[Thing]:
    found = parallel.map_all(lambda kind: cluster.names_of(kind, worker_only), kinds)
    return [(kind, name) for kind, names in zip(kinds, found, strict=True) for name in names]


def _delete_all(cluster: Cluster, things: list[Thing]) -> dict[Thing, str]:
    """Returns Azure's answer for each one that it would not delete."""

    def delete(thing: Thing) -> None:
        kind, name = thing
        force = {"force_deletion": True} if kind is VM else {}
        reply = cluster.api.act(kind, "delete", cluster.group, name, **force)
        cluster.api.finish(reply, f"deleting {name}", TIMEOUT)

    causes = {}
    for thing, outcome in zip(things, parallel.attempt_all(delete, things), strict=True):
        if isinstance(outcome, SkyExtError) and not isinstance(outcome, Cancelled):
            causes[thing] = outcome.message
        elif isinstance(outcome, Exception):
            raise outcome
    return causes


def _confirm(cluster: Cluster, worker_only: bool, patient: bool) -> list[Thing]:
    kinds = tuple(kind for stage in STAGES for kind in stage)
    survivors: list[Thing] = []
    for _ in waiting.poll(CONFIRM_TIMEOUT if patient else 0):
        if not (survivors := _find(cluster, kinds, worker_only)):
            break
    if cluster.owns_group and not worker_only and cluster.api.get(GROUP, cluster.group):
        survivors.append((GROUP, cluster.group))
    return survivors


def _incomplete(
    cluster: Cluster, survivors: list[Thing], causes: dict[Thing, str]
) -> TeardownIncomplete:
    def line(thing: Thing) -> str:
        kind, name = thing
        vm: Vm | None = cluster.vm(name) if kind is VM else None
        cost = f" (${vm.hourly_cost:.2f}/h)" if vm and vm.hourly_cost is not None else ""
        return f"  {kind.title} {name}{cost}: {causes.get(thing, 'Azure still lists it.')}"

    # A VM that stays holds on to its disk, address and network, which need no line each.
    shown = [thing for thing in survivors if thing[0] is VM] or survivors
    others = len(survivors) - len(shown)
    title = f"Azure still holds{f' {others} other resources and' if others else ''}:"
    return TeardownIncomplete(
        "\n".join([title, *map(line, shown)]),
        f"VMs, disks and addresses bill until they are gone. Run `down` again, or delete them in "
        f"the Azure portal, in the resource group {cluster.group}.",
    )

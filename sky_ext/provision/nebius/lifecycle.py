"""One cluster's VMs, for the kit."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Sequence
from dataclasses import replace

from sky_ext import names
from sky_ext.errors import BadHost, CloudError, InvalidRequest, OfferUnavailable, RegionUnavailable
from sky_ext.provision import kit
from sky_ext.provision.instances import ClusterInfo, InstanceState, ProviderConfig, ProvisionConfig
from sky_ext.provision.nebius import bootstrap, inventory, kinds, nodes, prices, refusals, roles
from sky_ext.provision.nebius.api import NebiusApi
from sky_ext.provision.nebius.kinds import Kind, dig
from sky_ext.provision.nebius.nodes import Vm

_UP = (InstanceState.PENDING, InstanceState.RUNNING)
_DOWN = (InstanceState.STOPPED, InstanceState.STOPPING, InstanceState.DELETING)


class Vms(kit.Primitives[Vm]):
    cloud = "Nebius"
    noun = "VM"
    unsettled = (InstanceState.STOPPING, InstanceState.DELETING)  # the latter still holds its name

    def __init__(self, name: str, provider: ProviderConfig) -> None:
        super().__init__(name, provider)
        self.api = NebiusApi.of(provider)
        self.project: str = provider["project_id"]
        self.granted: set[str] = set()

    def nodes(self) -> list[Vm]:
        listed = nodes.read_all(self.api.list_all(kinds.VM, parent_id=self.project))
        return [vm for vm in listed if vm.cluster == self.name]

    def create(self, rank: int, config: ProvisionConfig) -> str:
        provider, spec = self.provider, copy.deepcopy(config.node_config)
        named = {"name": names.node(self.name, rank), "labels": spec.pop("labels")}
        spec["boot_disk"]["managed_disk"] |= named
        spec["network_interfaces"][0] |= {
            "subnet_id": provider["subnet_id"],
            "security_groups": [{"id": provider["firewall_id"]}],
        }
        if provider["fabric"]:
            spec["gpu_cluster"] = {"id": provider["gpu_cluster_id"]}
        if provider["max_gpu_price"]:
            spec["spot_pricing_policy"] = {"id": provider["price_cap_id"]}
        if provider["identity"]:
            spec["service_account_id"] = provider["service_account_id"]
        return self.api.create(kinds.VM, {"parent_id": self.project, **named}, spec, wait=False)

    def start(self, node: Vm, config: ProvisionConfig) -> None:
        self.api.change(kinds.VM, "Start", node.id, lambda: self._state_now(node) in _UP)

    def stop(self, node: Vm) -> None:
        """A preempted VM is asked too, so that it then counts as stopped by the user."""
        if node.state not in _DOWN:
            done = (*_DOWN, *kit.AT_REST)
            with contextlib.suppress(refusals.NotFound):
                self.api.change(kinds.VM, "Stop", node.id, lambda: self._state_now(node) in done)

    def delete(self, node: Vm) -> None:
        self.api.delete(kinds.VM, node.id)

    def terminate(self, worker_only: bool) -> None:
        """A VM takes its disk and address with it, and holds on to the rest until it is gone."""
        super().terminate(worker_only)
        extras = [kind for kind, key in inventory.EXTRAS.items() if self.provider.get(key)]
        for kind in () if worker_only else (*extras, kinds.FIREWALL):
            self.clear(functools.partial(self._remaining, kind))

    def _remaining(self, kind: Kind) -> list[kit.Doomed]:
        return [
            kit.Doomed(id, f"{kind.word} {id}", functools.partial(self.api.delete, kind, id))
            for id in self.api.find(kind, self.project, self.name)
        ]

    def look(self) -> list[Vm]:
        """Asks by name for any node that the list lacks, before it counts as vanished."""
        found = self.nodes()
        for rank in set(range(self.size)) - {vm.rank or 0 for vm in found}:
            with contextlib.suppress(refusals.NotFound):
                named = {"parent_id": self.project, "name": names.node(self.name, rank)}
                found += nodes.read_all([self.api.read(kinds.VM, "GetByName", **named)])
        return found

    def starting(self, node: Vm) -> kit.Outlook:
        if node.state in kit.AT_REST:
            return self._why_off(node)
        group = self.provider.get("group_id")
        if granted := node.id in self.granted or not group or roles.grant(self.api, group, node.id):
            self.granted.add(node.id)
        outlook = super().starting(node)
        ungranted = isinstance(outlook, kit.Ready) and not granted
        return kit.Waiting("waiting for the right to stop itself") if ungranted else outlook

    def _why_off(self, node: Vm) -> kit.Outlook:
        """A failed start leaves its reason in the operation."""
        ended, failure = self.api.last_operation(node.id)
        if isinstance(failure, OfferUnavailable | RegionUnavailable | InvalidRequest):
            return kit.Dead(failure)
        # The start may have succeeded since the VM was listed.
        if not ended or self._state_now(node) not in kit.AT_REST:
            return kit.Waiting(node.reason)
        cause = failure.message if failure else f"It is {node.reason}."
        return kit.Dead(BadHost(f"On Nebius, {self.title(node)} did not stay up. {cause}"))

    def stopping(self, node: Vm) -> kit.Outlook:
        if node.state is InstanceState.FAILED:
            text = f"Nebius reports {self.title(node)} as {node.reason}."
            return kit.Dead(BadHost(text, "Take the cluster down."))
        return super().stopping(node)

    def _state_now(self, node: Vm) -> InstanceState:
        return nodes.state(self.api.read(kinds.VM, "Get", id=node.id))[0]

    def addresses(self, nodes: Sequence[Vm]) -> ClusterInfo:
        spec, rate = nodes[0].spec, None
        firewall = dig(spec, "network_interfaces", 0, "security_groups", 0, "id")
        ports = sorted(bootstrap.opened_ports(self.api, firewall) - {22}) if firewall else []
        with contextlib.suppress(CloudError):  # no price is no reason to lose the addresses
            rate = prices.rate(self.api, self.provider, spec)
        return ClusterInfo(
            tuple(
                replace(
                    info,
                    ports={port: ssh._replace(port=port) for ssh in info.ssh for port in ports},
                    hourly_cost=rate,
                )
                for info in super().addresses(nodes).instances
            )
        )


LIFECYCLE = kit.Lifecycle(Vms)

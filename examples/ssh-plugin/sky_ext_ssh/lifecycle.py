"""A cluster on your machines. A node's id is its host, as listed."""

from collections.abc import Sequence

from sky_ext.provision import kit
from sky_ext.provision.instances import (
    ClusterInfo,
    Endpoint,
    InstanceInfo,
    InstanceState,
    ProviderConfig,
    ProvisionConfig,
)
from sky_ext_ssh.api import Report, Ssh


class Machines(kit.Primitives[Report]):
    cloud, noun = "ssh", "host"
    hint = "Its files, key or jobs may remain there. Your own machines cost nothing meanwhile."

    def __init__(self, name: str, provider: ProviderConfig) -> None:
        super().__init__(name, provider)
        self.ssh, self.hosts = Ssh(provider["ssh_config"]), list(provider["hosts"])

    @property
    def size(self) -> int:
        return len(self.hosts)

    def nodes(self) -> list[Report]:
        return [node for node in self.ssh.look(self.hosts) if node.cluster == self.name]

    def create(self, rank: int, config: ProvisionConfig) -> str:
        key = config.node_config["public_key"]
        return self.ssh.call(self.hosts[rank], "start", cluster=self.name, rank=rank, key=key).id

    def start(self, node: Report, config: ProvisionConfig) -> None:
        self.create(self.hosts.index(node.id), config)

    def stop(self, node: Report) -> None:
        """End the cluster's processes. The machine stays on, and stays reserved for it."""
        self.ssh.call(node.id, "stop", cluster=self.name)

    def delete(self, node: Report) -> None:
        self.ssh.call(node.id, "down", cluster=self.name)
        self.hosts.remove(node.id)  # Its own answer confirms it.

    def targets(self, worker_only: bool) -> list[Report]:
        """List the hosts without asking them, so that one that is off holds up no other."""
        ranks = {host: self.provider["hosts"].index(host) for host in self.hosts}
        return [
            Report(id=host, cluster=self.name, rank=rank, state=InstanceState.UNKNOWN, reason="")
            for host, rank in ranks.items()
            if rank or not worker_only
        ]

    def starting(self, node: Report) -> kit.Outlook:
        return kit.Ready() if node.started else super().starting(node)

    def addresses(self, nodes: Sequence[Report]) -> ClusterInfo:
        return ClusterInfo(tuple(map(self._addresses, nodes)))

    def _addresses(self, node: Report) -> InstanceInfo:
        user, name, port = self.ssh.resolve(node.id)
        return InstanceInfo(
            node.id,
            internal_ip=node.address,
            ssh=(Endpoint(name, port),),
            ssh_user=user,
            peer_ssh=Endpoint(node.address, node.port),
            ports={each: Endpoint(name, each) for each in self.provider.get("ports", ())},
            started=node.started,
        )


LIFECYCLE = kit.Lifecycle(Machines)


def read_console(instance_id: str, provider_config: ProviderConfig) -> str:
    return Ssh(provider_config["ssh_config"]).call(instance_id, "look").console

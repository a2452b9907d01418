"""The functions that a cloud's package provides. docs/plugins.md is the guide.

They raise only the `CloudError` family, print nothing, and are safe to call from threads. They
wait through `sky_ext.waiting` and fan out through `sky_ext.parallel`, so that they can be
interrupted. Importing the package is cheap: SDKs load inside functions, after credentials are
found. `settings` is an instance of the package's `Settings`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from sky_ext.provision.instances import (
    Account,
    CloudCluster,
    ClusterInfo,
    InstanceState,
    InstanceStatus,
    NodeSetup,
    ProviderConfig,
    ProvisionConfig,
    ProvisionRecord,
)
from sky_ext.provision.offers import Capabilities, Feature, Offer, OfferRequest, Volume

# Called on each poll of a wait, with the statuses by instance id.
Progress = Callable[[dict[str, InstanceStatus]], None]


class Provisioner(Protocol):
    """What every cloud's package must provide."""

    CAPABILITIES: Capabilities
    TEMPLATE: Path  # Jinja that renders to YAML with the sections `provider` and `node`
    Settings: type  # a frozen dataclass with defaults: the cloud's section of config.yaml

    def check_credentials(self, settings: Any) -> Account:
        """Make a real read-only call that proves the key and its permissions."""

    def get_account(self, settings: Any) -> str:
        """Return the account's id or, where the API has none, the key's fingerprint.

        It is called often, so it must be cheap.
        """

    def list_offers(self, request: OfferRequest, settings: Any) -> list[Offer]:
        """List what this account can rent now, or raise `Unsupported` with the reason."""

    def list_clusters(self, settings: Any) -> list[CloudCluster]:
        """List all on the account that `names.parse` recognises, whoever the owner is.

        The number of calls must not grow with the number of clusters. A partial listing is an
        error: `PartlyListed` carries the clusters of the places that answered.
        """

    def node_setup(
        self, cluster_name_on_cloud: str, offer: Offer, request: OfferRequest, settings: Any
    ) -> NodeSetup:
        """Tell the boot script about this cloud, without making a call."""

    def bootstrap_instances(
        self, region: str, cluster_name_on_cloud: str, config: ProvisionConfig
    ) -> ProvisionConfig:
        """Create or reuse what the nodes need, and return the completed config."""

    def run_instances(
        self, region: str, cluster_name: str, cluster_name_on_cloud: str, config: ProvisionConfig
    ) -> ProvisionRecord:
        """Converge on `count` nodes: adopt, resume, then create. Return without waiting.

        A create is never repeated blindly: after a timeout or 5xx, look for it by name first.
        Deletes nothing that holds data; after a failure the launcher terminates or stops.
        """

    def wait_instances(
        self,
        region: str,
        cluster_name_on_cloud: str,
        state: InstanceState,
        provider_config: ProviderConfig,
        timeout: float,
        progress: Progress,
    ) -> None:
        """Wait until all nodes are STOPPED, or RUNNING with an SSH endpoint or a route.

        A node that waits its turn is reported as QUEUED, with the queue's reason.
        Fails early on a dead or vanished node. `WaitTimeout` carries the cloud's own reason.
        """

    def query_instances(
        self, cluster_name_on_cloud: str, provider_config: ProviderConfig
    ) -> dict[str, InstanceStatus]:
        """Return the nodes by instance id, and none only if the cloud confirms that."""

    def get_cluster_info(
        self, region: str, cluster_name_on_cloud: str, provider_config: ProviderConfig
    ) -> ClusterInfo:
        """Return the nodes' addresses or routes, and their devices, as of now.

        Nodes whose route has `to_storage` are listed while they are queued or stopped too, with
        the instance ids and the routes that they have when they run.
        """

    def terminate_instances(
        self, cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
    ) -> None:
        """Delete the nodes and all that bootstrap made; return once the cloud confirms it.

        Already gone is success. One refused delete stops no other: `TeardownIncomplete` names
        each survivor, its hourly cost and the cloud's answer.
        """


class Optional(Protocol):
    """What a cloud's package may leave out."""

    def stop_instances(
        self, cluster_name_on_cloud: str, provider_config: ProviderConfig, worker_only: bool = False
    ) -> None:
        """Ask for a stop that ends compute billing, and cancel any start that is queued."""

    def open_ports(
        self, cluster_name_on_cloud: str, ports: Sequence[int], provider_config: ProviderConfig
    ) -> None:
        """Open more TCP ports on a running cluster. `terminate_instances` closes them."""

    def read_console(self, instance_id: str, provider_config: ProviderConfig) -> str:
        """Return the end of the boot script's output, even when the node is stopped.

        It may take seconds. The launcher looks in it for why a boot failed and why a node stopped
        itself.
        """

    def explain_loss(self, cluster_name_on_cloud: str, provider_config: ProviderConfig) -> str:
        """Say in a clause why the cloud has taken or restarted nodes, even if they are gone.

        It is asked after a job was lost, and only for messages. Return "" if nothing is known.
        """

    def pinned_settings(self, regions: Collection[str | None], settings: Any) -> dict[str, Any]:
        """Return settings that keep later launches where this shell's would go now.

        Managed jobs, pools and services store them with their task. It makes no call to the cloud.
        """

    def missing_features(
        self, cluster_name_on_cloud: str, provider_config: ProviderConfig
    ) -> Mapping[Feature, str]:
        """Say which of `SELF_STOP` and `SELF_DELETE` the cloud has refused these nodes, and why.

        It is for what no plan can foresee. A launch asks after `bootstrap_instances`, so that no
        node is rented in vain, and again once the nodes run.
        """

    def pull_cost(self, offer: Offer, seconds: float) -> float:
        """Estimate what one node pays in traffic for an `unbilled_pull` of this length."""

    def traffic_charges(self, since: float, settings: Any) -> dict[str, float]:
        """Return the dollars that the cloud has billed for traffic, by name on the cloud.

        It covers the clusters that were made since that time, deleted ones too.
        """

    def identity_variables(self, account: str, offer: Offer, settings: Any) -> dict[str, str]:
        """Return the variables with which sky-ext, on such a machine, logs in as that machine."""

    def begin_login(self, region: str | None, settings: Any) -> None:
        """Begin to open the connections that `list_offers` will need, and return at once."""

    def canonical_region(self, region: str) -> str:
        """Turn a region as users spell it into the one that offers carry."""

    def catalog_offers(self, request: OfferRequest, settings: Any) -> list[Offer]:
        """Make offers from the price snapshot, with no credentials, network or SDK."""

    def fetch_catalog(self, settings: Any) -> list[dict[str, str]]:
        """Fetch the rows of a new snapshot from the cloud's own API."""

    def create_volume(self, name_on_cloud: str, size_gb: int, zone: str, settings: Any) -> Volume:
        """Create a volume, or adopt the one that already has this name."""

    def list_volumes(self, settings: Any) -> list[Volume]:
        """List all volumes on the account."""

    def delete_volume(self, volume_id: str, settings: Any) -> None:
        """Delete a volume and see it gone, or refuse while a machine uses it."""

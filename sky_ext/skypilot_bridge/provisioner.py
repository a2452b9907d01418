"""SkyPilot's provisioner functions for one cloud. It passes arguments by position and by name."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from sky import sky_logging
from sky.provision import common
from sky.utils.resources_utils import port_ranges_to_set
from sky.utils.status_lib import ClusterStatus

from sky_ext import names
from sky_ext.errors import OfferUnavailable, SkyExtError
from sky_ext.planner import fit
from sky_ext.provision import boot, template
from sky_ext.provision.instances import (
    InstanceInfo,
    InstanceState,
    InstanceStatus,
    ProviderConfig,
    ProvisionConfig,
    ProvisionRecord,
)
from sky_ext.provision.offers import Offer
from sky_ext.provision.registry import Cloud
from sky_ext.skypilot_bridge.translation import TRANSLATORS, RentalRequest

log = sky_logging.init_logger("sky.provision.sky_ext")  # under theirs, to reach provision.log

OFFERS_TRIED = 5  # then SkyPilot's own failover takes over
_STATUSES = {
    InstanceState.RUNNING: ClusterStatus.UP,
    InstanceState.STOPPED: ClusterStatus.STOPPED,
    InstanceState.PREEMPTED: ClusterStatus.STOPPED,
    InstanceState.DELETING: None,
}
SkyPilotConfig = dict[str, Any] | None  # its provider config


@contextmanager
def _failure_shown() -> Iterator[None]:
    """Log a failure as a warning, since SkyPilot reports any as a lack of resources."""
    try:
        yield
    except SkyExtError as error:
        log.warning("%s", error)
        raise


@dataclass(frozen=True)
class Provisioner:
    """One of our clouds, behind SkyPilot's functions."""

    cloud: Cloud
    timeout: float

    def bootstrap_instances(
        self, region: str, cluster_name_on_cloud: str, config: common.ProvisionConfig
    ) -> common.ProvisionConfig:
        """Do nothing yet: our bootstrap needs an offer, so `run_instances` calls it."""
        return config

    def run_instances(
        self,
        region: str,
        cluster_name: str,
        cluster_name_on_cloud: str,
        config: common.ProvisionConfig,
    ) -> common.ProvisionRecord:
        api, name = self.cloud.api, cluster_name_on_cloud
        with _failure_shown(), self._cluster(name, config.provider_config) as ours:
            states = {status.state for status in api.query_instances(name, ours).values()}
            if states - {InstanceState.DELETING}:
                existing = ProvisionConfig(ours, {}, config.count, create_missing=False)
                made = api.run_instances(region, cluster_name, name, existing)
            else:
                made = self._rent(region, cluster_name, name, config)
        return common.ProvisionRecord(
            provider_name=self.cloud.name,
            region=region,
            zone=config.provider_config.get("availability_zone"),
            cluster_name=name,
            head_instance_id=made.head_instance_id,
            resumed_instance_ids=list(made.resumed_instance_ids),
            created_instance_ids=list(made.created_instance_ids),
        )

    def wait_instances(
        self, region: str, cluster_name_on_cloud: str, state: ClusterStatus | None
    ) -> None:
        def progress(statuses: dict[str, InstanceStatus]) -> None:
            for instance_id, status in statuses.items():
                log.debug("%s is %s", instance_id, status.reason)

        if state is None:  # `terminate_instances` has waited already.
            return
        goal = InstanceState.STOPPED if state is ClusterStatus.STOPPED else InstanceState.RUNNING
        with _failure_shown(), self._cluster(cluster_name_on_cloud, None) as ours:
            self.cloud.api.wait_instances(
                region, cluster_name_on_cloud, goal, ours, self.timeout, progress
            )

    def query_instances(
        self,
        cluster_name: str,
        cluster_name_on_cloud: str,
        provider_config: SkyPilotConfig = None,
        non_terminated_only: bool = True,
        retry_if_missing: bool = False,
    ) -> dict[str, tuple[ClusterStatus | None, str | None]]:
        with self._cluster(cluster_name_on_cloud, provider_config) as ours:
            statuses = self.cloud.api.query_instances(cluster_name_on_cloud, ours)
        found = {}
        for instance_id, status in statuses.items():
            theirs = _STATUSES.get(status.state, ClusterStatus.INIT)
            if theirs or not non_terminated_only:
                found[instance_id] = (theirs, None if theirs is ClusterStatus.UP else status.reason)
        return found

    def get_cluster_info(
        self, region: str, cluster_name_on_cloud: str, provider_config: SkyPilotConfig = None
    ) -> common.ClusterInfo:
        head = self._head(cluster_name_on_cloud, provider_config)
        if not head:
            return common.ClusterInfo({}, None, self.cloud.name, provider_config)
        info = common.InstanceInfo(
            instance_id=head.instance_id,
            internal_ip=head.internal_ip,
            external_ip=head.ssh[0].host,
            tags={},
            ssh_port=head.ssh[0].port,
            node_name=head.instance_id,
        )
        return common.ClusterInfo(
            {head.instance_id: [info]}, head.instance_id, self.cloud.name, provider_config
        )

    def query_ports(
        self,
        cluster_name_on_cloud: str,
        ports: list[str],
        head_ip: str | None = None,
        provider_config: SkyPilotConfig = None,
    ) -> dict[int, list[common.Endpoint]]:
        head, wanted = self._head(cluster_name_on_cloud, provider_config), port_ranges_to_set(ports)
        return {
            port: [common.SocketEndpoint(port=outside.port, host=outside.host)]
            for port, outside in (head.ports if head else {}).items()
            if port in wanted
        }

    def stop_instances(
        self, cluster_name_on_cloud: str, provider_config: SkyPilotConfig, worker_only: bool = False
    ) -> None:
        with self._cluster(cluster_name_on_cloud, provider_config) as ours:
            self.cloud.optional.stop_instances(cluster_name_on_cloud, ours, worker_only)
        if not worker_only:
            self.wait_instances("", cluster_name_on_cloud, ClusterStatus.STOPPED)

    def terminate_instances(
        self, cluster_name_on_cloud: str, provider_config: SkyPilotConfig, worker_only: bool = False
    ) -> None:
        with self._cluster(cluster_name_on_cloud, provider_config) as ours:
            self.cloud.api.terminate_instances(cluster_name_on_cloud, ours, worker_only)

    @contextmanager
    def _cluster(self, name: str, theirs: SkyPilotConfig) -> Iterator[ProviderConfig]:
        """Yield our provider config, and recognise SkyPilot's name for the cluster.

        That name must stay, since SkyPilot's autostop on the node finds the machine by it.
        """
        try:
            with names.recognising(name):
                yield TRANSLATORS[self.cloud.name].provider_config(theirs or {})
        except SkyExtError as error:
            # Our own command does not see these machines, so its `down` would leave them billing.
            error.hint = error.hint.replace("`sky-ext ", "`sky ")
            raise

    def _head(self, name: str, theirs: SkyPilotConfig) -> InstanceInfo | None:
        """Return the head's addresses if it runs. A stopped node's port may be a stranger's."""
        with self._cluster(name, theirs) as ours:
            statuses = self.cloud.api.query_instances(name, ours)
            running = {key for key, each in statuses.items() if each.state is InstanceState.RUNNING}
            nodes = self.cloud.api.get_cluster_info("", name, ours).instances if running else ()
        return next((node for node in nodes if node.instance_id in running and node.ssh), None)

    def _rent(
        self, region: str, cluster_name: str, name: str, config: common.ProvisionConfig
    ) -> ProvisionRecord:
        """Rent the cheapest offer that is to be had, out of the first few."""
        wanted = TRANSLATORS[self.cloud.name].rental_request(region, config)
        api, settings = self.cloud.api, replace(self.cloud.settings, **wanted.settings)
        offers = fit.fitting(api.list_offers(wanted.request, settings), wanted.request)
        ranked = sorted(offers, key=lambda offer: (offer.stock == "none", offer.node_cost))
        for offer in ranked[:OFFERS_TRIED]:
            log.info("Renting %s on %s at $%.2f/h.", offer.instance_type, offer.infra, offer.price)
            rendered = self._render(cluster_name, name, offer, wanted, config)
            try:
                completed = api.bootstrap_instances(offer.region, name, rendered)
                return api.run_instances(offer.region, cluster_name, name, completed)
            except OfferUnavailable as error:
                log.info("%s", error.message)
                refusal = error
        raise refusal

    def _render(
        self,
        cluster_name: str,
        name: str,
        offer: Offer,
        wanted: RentalRequest,
        config: common.ProvisionConfig,
    ) -> ProvisionConfig:
        """Render our node template, with a boot script that starts no agent or guard."""
        setup = self.cloud.api.node_setup(name, offer, wanted.request, self.cloud.settings)
        # No agent of ours will claim this node, so a boot guard would stop it in mid-job.
        setup = replace(
            setup,
            user=config.authentication_config["ssh_user"],
            storage=None,
            halt_script="",
            prelude=setup.prelude + wanted.prelude,
        )
        context = template.TemplateContext(
            cluster_name=cluster_name,
            cluster_name_on_cloud=name,
            owner="",
            account="",
            offer=replace(offer, details={**offer.details, **wanted.details}),
            request=wanted.request,
            settings=self.cloud.settings,
            boot=boot.build(
                setup, config.node_config["PublicKey"].strip(), 0, container=True, agent=False
            ),
        )
        rendered = template.render(self.cloud.api.TEMPLATE, context)
        return replace(rendered, registry_login=wanted.login)

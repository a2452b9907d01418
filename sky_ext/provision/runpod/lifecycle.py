"""A cluster on RunPod: a lone pod or, with several nodes, an Instant Cluster."""

from __future__ import annotations

import functools
import re
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources

from sky_ext import parallel
from sky_ext.errors import BadHost, CloudError, InvalidRequest, OfferUnavailable, Unsupported
from sky_ext.provision import kit
from sky_ext.provision.instances import (
    ClusterInfo,
    InstanceState,
    NodeSetup,
    ProviderConfig,
    ProvisionConfig,
    ProvisionRecord,
)
from sky_ext.provision.offers import Offer, OfferRequest
from sky_ext.provision.runpod import community
from sky_ext.provision.runpod.account import Settings
from sky_ext.provision.runpod.api import (
    CLUSTERS,
    PODS,
    REGISTRIES,
    TEMPLATES,
    Api,
    Json,
    Kind,
    base_url,
    quota_gap,
)
from sky_ext.provision.runpod.nodes import Pod, get_pod, holdings_of, items_of, list_pods
from sky_ext.provision.runpod.offers import CLUSTER_CANNOT_STOP

LOG_INTERVAL = 20.0
_PULL_REFUSED = re.compile(r"pull access denied|manifest unknown|unauthorized: ", re.I)


_CONTAINER_KEYS = ("image", "entrypoint", "cmd", "disk", "env", "ports")


_HALT_FALLBACK = """
u=$SKY_EXT_API/v2/pods/$SKY_EXT_POD
if [ "$1" = down ]; then set -- -XDELETE "$u"; else set -- -d '{"action": "stop"}' "$u/action"; fi
echo "Authorization: Bearer $RUNPOD_API_KEY" |
curl -fm 20 -A sky-ext -H @- -H "Content-Type: application/json" "$@"
"""


class LonePod(kit.Primitives[Pod]):
    """A cluster of one pod. A poll takes few calls, since the quota may be 60 a minute."""

    cloud, noun = "RunPod", "pod"
    calls_per_look = 1

    def __init__(self, name: str, provider: ProviderConfig) -> None:
        super().__init__(name, provider)
        self.api = Api()
        self.watched: list[str] = []
        self.addressed: set[str] = set()
        self.log_lines: dict[str, str] = {}
        self.log_read = time.monotonic()
        self.log_reads: dict[str, parallel.Started[str]] = {}

    def nodes(self) -> list[Pod]:
        return holdings_of(self.api, self.name).pods

    def create(self, rank: int, config: ProvisionConfig) -> str:
        if config.node_config["cloud"] == "COMMUNITY":
            return community.create_pod(self.api, config.node_config)
        return self.api.create(PODS, config.node_config)

    def delete(self, node: Pod) -> None:
        self.api.delete(PODS, node.id)

    def needs_start(self, node: Pod) -> bool:
        return node.state in (InstanceState.STOPPED, InstanceState.FAILED)

    def start(self, node: Pod, config: ProvisionConfig) -> None:
        try:
            self.api.act(node.id, "start")
        except kit.Refused as error:
            # A repeated start is refused when the first, whose reply was lost, has worked.
            if (now := get_pod(self.api, node.id)) is None:
                raise BadHost(f"RunPod no longer has pod {node.id}.") from error
            if self.needs_start(now):
                raise OfferUnavailable(
                    f"RunPod cannot start pod {node.id}: {error.detail} A stopped pod gives up its "
                    "GPUs but stays tied to its host. Its disk is kept, and still billed.",
                    "Run `sky-ext start` later; or start the pod with zero GPUs in the RunPod "
                    "console to copy its files; or give them up with `sky-ext down`. A network "
                    "volume lets data move to any host of its data centre.",
                ) from error

    def stop(self, node: Pod) -> None:
        try:
            if node.state is not InstanceState.STOPPED:
                self.api.act(node.id, "stop")
        except kit.Refused as error:
            if (now := get_pod(self.api, node.id)) and now.state is not InstanceState.STOPPED:
                raise BadHost(
                    f"RunPod cannot stop pod {node.id}, which is {now.reason}: {error.detail}",
                    "It may still be billing. See the RunPod console, or use `sky-ext down`.",
                ) from error

    def look(self) -> list[Pod]:
        """Find the pod's id once, and from then on read the pod alone."""
        self.watched = self.watched or self.ids_of(0)[:1]
        return [pod for pod in map(self._read, self.watched) if pod]

    def pause(self, pause: kit.Pause) -> None:
        pause.sleep(max(pause.gap, quota_gap(self.api.url, pause.crowd * self.calls_per_look)))

    def starting(self, node: Pod) -> kit.Outlook:
        """Judge a pod by its port and its system log, since RUNNING comes before the pull."""
        lack = ""
        if node.state is InstanceState.RUNNING:
            if node.id not in self.addressed:
                lack = "no public SSH port yet"
            elif node.group_id and (node.rank is None or not node.group_ip):
                lack = "no rank or cluster address yet"
            else:
                return kit.Ready()
        dead = isinstance(super().starting(node), kit.Dead)
        line = self.diagnose(node) if dead else self._log_line(node)
        if _PULL_REFUSED.search(line):
            hint = "Check image_id and, for a private image, the registry login."
            return kit.Dead(InvalidRequest(f"RunPod cannot pull the image: {line}", hint))
        reason = ", ".join(filter(None, (node.reason, lack, line)))
        if dead:
            text = f"RunPod reports {self.title(node)} as {reason}."
            return kit.Dead(BadHost(text, "Its logs are in the RunPod console."))
        return kit.Waiting(reason)

    def _log_line(self, node: Pod) -> str:
        """Return the system log's last known line, and read a newer one in the background.

        A read takes seconds, in which the pod may come up.
        """
        if (read := self.log_reads.get(node.id)) and read.done():
            self.log_lines[node.id] = self.log_reads.pop(node.id).result()
        elif not read and time.monotonic() - self.log_read > LOG_INTERVAL:
            self.log_reads[node.id] = parallel.Started(functools.partial(self.diagnose, node))
            self.log_read = time.monotonic()
        return self.log_lines.get(node.id, "")

    def diagnose(self, node: Pod) -> str:
        try:
            return self.api.log(node.id, "system")[-1].strip()[:300]
        except (CloudError, IndexError):
            return ""

    def addresses(self, nodes: Sequence[Pod]) -> ClusterInfo:
        pods = parallel.map_all(lambda node: get_pod(self.api, node.id), nodes)
        # eth0 does not connect the members of an Instant Cluster.
        fabric = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME") if nodes[0].group_id else ()
        return ClusterInfo(
            tuple(p.info for p in pods if p and p.info), dict.fromkeys(fabric, "ens1")
        )

    def terminate(self, worker_only: bool) -> None:
        """Delete the pods, and then the template and the login, which cannot go while in use."""
        self.clear(lambda: self._machines(worker_only))
        if self.provider["private_image"] and not worker_only:
            self.clear(lambda: [*self._items(TEMPLATES), *self._items(REGISTRIES)])

    def _machines(self, worker_only: bool) -> list[kit.Doomed]:
        return [self.doom(pod) for pod in self.targets(worker_only)]

    def _items(self, kind: Kind) -> list[kit.Doomed]:
        """List the cluster's items of one kind, for deletion."""
        try:
            found = items_of(self.api, kind, self.name)
        except kit.Forbidden:
            if kind.key in self.provider.get("made", ()):
                raise
            return []  # Bootstrap lists before it creates, so this key has made none.
        return [self._doom_item(kind, item.id, f"{item.name} (free)") for item in found]

    def _doom_item(self, kind: Kind, item_id: str, title: str) -> kit.Doomed:
        delete = functools.partial(self.api.delete, kind, item_id)
        return kit.Doomed(item_id, f"{kind.noun} {title}", delete)

    def _read(self, pod_id: str) -> Pod | None:
        """Read a pod, and note whether it has its SSH port."""
        pod = get_pod(self.api, pod_id)
        if pod and pod.info and pod.info.ssh:
            self.addressed.add(pod_id)
        return pod


class InstantCluster(LonePod):
    """A cluster of several pods, which are created and deleted only together."""

    calls_per_look = 3
    listed = False  # whether the last look showed the Instant Cluster itself
    members: frozenset[str] = frozenset()

    def nodes(self) -> list[Pod]:
        return holdings_of(self.api, self.name, CLUSTERS).nodes

    def create(self, rank: int, config: ProvisionConfig) -> str:
        return self.api.create(CLUSTERS, config.node_config)

    def ids_of(self, rank: int) -> list[str]:
        return [item.id for item in items_of(self.api, CLUSTERS, self.name)]

    def discard(self, node_id: str) -> None:
        self.api.delete(CLUSTERS, node_id)

    @property
    def expects_more(self) -> bool:
        return self.listed or super().expects_more

    def look(self) -> list[Pod]:
        held = holdings_of(self.api, self.name, CLUSTERS)
        self.listed = bool(held.others)
        # A listing has no addresses. Ask pod by pod, up to the first that has none yet.
        for pod in held.pods:
            if pod.state is InstanceState.RUNNING and pod.id not in self.addressed:
                self._read(pod.id)
                if pod.id not in self.addressed:
                    break
        return held.pods

    def targets(self, worker_only: bool) -> list[Pod]:
        raise Unsupported(CLUSTER_CANNOT_STOP, "Download the results, then use `sky-ext down`.")

    def _machines(self, worker_only: bool) -> list[kit.Doomed]:
        if worker_only:
            raise Unsupported("RunPod deletes an Instant Cluster only as a whole.")
        held = holdings_of(self.api, self.name, CLUSTERS)
        pods = held.pods
        if self.members and not held.others:
            # Members can outlast their cluster, which alone said whose they are.
            pods = [
                pod
                for pod in list_pods(self.api)
                if pod.id in self.members or pod.cluster == self.name
            ]
        self.members |= {pod.id for pod in pods}
        groups = [self._doom_item(CLUSTERS, item.id, item.id) for _, item in held.others]
        return groups + [
            self.doom(p)._replace(delete=None) if p.group_id else self.doom(p) for p in pods
        ]


def _primitives(name: str, provider: ProviderConfig) -> LonePod:
    return (InstantCluster if provider["instant_cluster"] else LonePod)(name, provider)


LIFECYCLE = kit.Lifecycle(_primitives)


def run_instances(
    region: str, cluster_name: str, cluster_name_on_cloud: str, config: ProvisionConfig
) -> ProvisionRecord:
    """Converge on a lone pod through the kit, or create an Instant Cluster as a whole."""
    if not config.provider_config["instant_cluster"]:
        return LIFECYCLE.run_instances(region, cluster_name, cluster_name_on_cloud, config)
    group = InstantCluster(cluster_name_on_cloud, config.provider_config)
    if (pods := group.nodes()) or not config.create_missing:
        return ProvisionRecord(next((pod.id for pod in pods if pod.rank == 0), None))
    return ProvisionRecord(None, (group.rent(0, config),))


def bootstrap_instances(
    region: str, cluster_name_on_cloud: str, config: ProvisionConfig
) -> ProvisionConfig:
    """Store the registry login, and a template that holds it, for a private image."""
    login, node = config.registry_login, config.node_config
    if login is None or not config.create_missing or "templateId" in node:
        return config
    ensure = functools.partial(_ensure, Api(), cluster_name_on_cloud)
    secret = {"username": login.username, "password": login.password}
    pull = {"registry": ensure(REGISTRIES, {"name": f"{cluster_name_on_cloud}-login", **secret})}
    made = [REGISTRIES.key]
    if config.count > 1 or node["cloud"] == "COMMUNITY":
        # Neither create takes a login, but both take a template that holds one.
        container = {key: node[key] for key in _CONTAINER_KEYS}
        quiet = {"startSsh": False, "startJupyter": False}  # Both default to true.
        template = {"name": f"{cluster_name_on_cloud}-template", **container, **pull, **quiet}
        pull = {"templateId": ensure(TEMPLATES, template)}
        made.append(TEMPLATES.key)
    if config.count > 1:  # Unlike a pod's create, a cluster's refuses these beside a template.
        node = {key: value for key, value in node.items() if key not in _CONTAINER_KEYS}
    provider = {**config.provider_config, "private_image": True, "made": made}
    return replace(config, provider_config=provider, node_config={**node, **pull})


def _ensure(api: Api, name_on_cloud: str, kind: Kind, body: Json) -> str:
    """Return the id of the cluster's item of this kind, and create it if there is none."""

    def find() -> list[str]:
        return [item.id for item in items_of(api, kind, name_on_cloud)]

    if existing := find():
        return existing[0]
    return kit.create_once(lambda: api.create(kind, body), find, lambda id: api.delete(kind, id))


def node_setup(
    cluster_name_on_cloud: str, offer: Offer, request: OfferRequest, settings: Settings
) -> NodeSetup:
    # The script goes without its docstring, since a start command has at most 4,000 characters.
    halt = (resources.files(__package__) / "halt.py").read_text(encoding="utf-8")
    return NodeSetup(
        storage=offer.details["lasting_path"],
        id_variable="RUNPOD_POD_ID" if request.volumes else None,
        # The halt script must work whatever becomes of a job's environment.
        prelude=f"SKY_EXT_POD=$RUNPOD_POD_ID SKY_EXT_API={shlex.quote(base_url())}",
        hidden_variables=("RUNPOD_API_KEY", "SKY_EXT_POD", "SKY_EXT_API"),
        halt_script=halt.rpartition('"""')[2] if request.num_nodes == 1 else "",
        halt_fallback=_HALT_FALLBACK,
    )


def read_console(instance_id: str, provider_config: ProviderConfig) -> str:
    return "\n".join(Api().log(instance_id, "container"))

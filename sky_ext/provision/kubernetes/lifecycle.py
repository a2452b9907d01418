"""A cluster's life as bare pods: they start together, end themselves, and leave nothing behind."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from sky_ext import errors, names, parallel, waiting
from sky_ext.provision import kit, unprivileged
from sky_ext.provision.contract import Progress
from sky_ext.provision.instances import (
    InstanceState,
    NodeSetup,
    ProviderConfig,
    ProvisionConfig,
    ProvisionRecord,
)
from sky_ext.provision.kubernetes import nodes, pods, removal, scripts, volumes
from sky_ext.provision.kubernetes.api import Object, Place, Refusal, Watch
from sky_ext.provision.kubernetes.nodes import Node
from sky_ext.provision.kubernetes.patches import merged
from sky_ext.provision.kubernetes.settings import Settings
from sky_ext.provision.offers import Offer, OfferRequest
from sky_ext.provision.retry import retry_through_outage

GANG_SECONDS = 30.0  # Some pods may hold GPUs for this long while there is no room for the others.
_SCALING_SECONDS = 900.0  # They may for this long while an autoscaler makes room.
_SCALING = ("TriggeredScaleUp", "Nominated")  # These events are the autoscaler's and Karpenter's.
_EVENT_SECONDS = 3.0
_FRESH_SECONDS = 1.0
_SIGNAL_SECONDS = 5.0
_SETTINGS_HINT = "Change the task, or the kubernetes section of config.yaml, to suit the cluster."

# A wait ends with the nodes' addresses, so the question that follows it needs no call.
_just_seen: dict[str, tuple[float, Sequence[Node]]] = {}


class Cluster(kit.Primitives[Node]):
    cloud, noun = "Kubernetes", "pod"
    lagging = expects_more = False  # The API's lists are never behind.
    unsettled = (InstanceState.STOPPING, InstanceState.DELETING)

    def __init__(self, name: str, provider: ProviderConfig) -> None:
        super().__init__(name, provider)
        self.place = Place.of_cluster(provider)
        self.has_claim = bool(provider["workdir_claim"])
        self.watch = Watch(self.place, nodes.selector(name))
        self.seen: Sequence[Node] = ()
        self.is_starting = False
        self._split_since: float | None = None  # Since then, only some of its pods have room.
        self._events: dict[str, tuple[float, list[Object]]] = {}

    def pods(self) -> list[Object]:
        return nodes.pods_of(self.place, self.name)

    def marker(self) -> Object | None:
        return self.place.get("configmaps", self.name) if self.has_claim else None

    def nodes(self) -> list[Node]:
        return self._nodes_of(self.pods())

    def _nodes_of(self, found: Sequence[Object]) -> list[Node]:
        marker = self.marker() if len(nodes.ranked(found)) < self.size else None
        return nodes.nodes_of(self.place, self.name, found, marker)

    # Starting

    def rent(self, rank: int, config: ProvisionConfig) -> str:
        """Create a pod. Its name is its key, so a create is safe to repeat."""
        return retry_through_outage(partial(self.create, rank, config))

    def create(self, rank: int, config: ProvisionConfig) -> str:
        pod = pods.of_node(self.name, rank, self.provider, config.node_config)
        if not config.create_missing:
            pod = merged(pod, {"spec": {"containers": [{"env": [scripts.RESUMING]}]}})
        self._admit(pod)
        return names.node(self.name, rank)

    def start(self, node: Node, config: ProvisionConfig) -> None:
        """Put a new pod in the place of the one that has ended. The files are on the claim."""
        if node.pod:
            removal.clear_pods(self.place, self.name, [node.id])
        self.rent(node.rank or 0, config)

    def _admit(self, pod: Object) -> None:
        """Create a pod, without root or with limits if the namespace asks for that."""
        try:
            self.place.create("pods", pod)
        except Refusal as refusal:
            if refusal.reason == "AlreadyExists":
                return
            if "exceeded quota" in refusal.message:
                hint = f"{self.place.typed('describe quota')} shows what is in use."
                raise errors.OfferUnavailable(refusal.message, hint) from refusal
            if not (adapted := pods.adapted(pod, refusal.message)):
                raise errors.InvalidRequest(refusal.message, _SETTINGS_HINT) from refusal
            self._admit(adapted)

    def look(self) -> Sequence[Node]:
        found = self._nodes_of(listed := self.watch.pods())
        if self.is_starting:
            self._check_files(listed)
        is_split = any(e.is_scheduled for e in found) and any(e.is_unschedulable for e in found)
        self._split_since = (self._split_since or time.monotonic()) if is_split else None
        self.seen = [self._explained(node) for node in found]
        return self.seen

    def _explained(self, node: Node) -> Node:
        """Add the latest event to a pod that is slow to start, as for a pull or a failed mount."""
        if node.state is not InstanceState.PENDING or node.failure:
            return node
        if not (events := self._events_of(node)) or events[-1].get("reason") == "Scheduled":
            return node
        reason = f"{node.reason} ({nodes.in_words(events[-1])})"
        is_vague = ":" not in node.reason
        is_pulling = is_vague and events[-1].get("reason") == "Pulling"
        return replace(node, reason=reason if is_vague else node.reason, unbilled_pull=is_pulling)

    def _events_of(self, node: Node) -> list[Object]:
        asked, events = self._events.setdefault(node.id, (time.monotonic(), []))
        if time.monotonic() - asked > _EVENT_SECONDS:
            found = nodes.events(self.place, node.id)
            uid = node.pod["metadata"]["uid"]
            events = [each for each in found if each["involvedObject"].get("uid") == uid]
            self._events[node.id] = time.monotonic(), events
        return events

    def pause(self, pause: kit.Pause) -> None:
        self.watch.await_change(min(pause.gap, pause.left))

    def starting(self, node: Node) -> kit.Outlook:
        if node.failure:
            return kit.Dead(nodes.init_failure(self.place, node.pod) or node.failure)
        if node.state in kit.AT_REST:
            return kit.Dead(
                errors.OfferUnavailable(f"{self.title(node)} did not start: {node.reason}.")
            )
        if node.state is InstanceState.QUEUED and (failure := self._out_of_patience(node)):
            return kit.Dead(failure)
        is_up = node.state is InstanceState.RUNNING and node.info and node.info.internal_ip
        return kit.Ready() if is_up else kit.Waiting(node.reason)

    def _out_of_patience(self, node: Node) -> errors.CloudError | None:
        """Return why an unscheduled pod is waited for no longer, if that is so."""
        allowed, title = self.provider["provision_timeout"], self.place.title
        if allowed is not None and time.monotonic() - self._began > max(allowed, _EVENT_SECONDS):
            cause = f"{title} had not placed {node.label} after {allowed} s. {node.reason}."
            return errors.QueueTimeout(cause, "Raise or remove kubernetes.provision_timeout.")
        if not (self._split_since and node.is_unschedulable):
            return None
        is_scaling = any(each.get("reason") in _SCALING for each in self._events_of(node))
        if time.monotonic() - self._split_since < (
            _SCALING_SECONDS if is_scaling else GANG_SECONDS
        ):
            return None
        placed = sum(each.is_scheduled for each in self.seen)
        return errors.OfferUnavailable(
            f"{title} has room for only {placed} of the {self.size} pods, so their GPUs are given "
            f"back. For {node.label}, it says: {node.reason}.",
            "Ask for less, or add --retry-until-up. A Kueue queue would wait for room for all.",
        )

    def join(self, timeout: float) -> None:
        """Record that running pods have files on the claim, and let the head reach its workers."""
        if self.has_claim:
            self._confirm_files()
            marker = pods.marker(self.name, self.size, self.seen[0].pod)
            retry_through_outage(partial(self._make, "configmaps", marker))
        if self.size > 1:
            retry_through_outage(partial(self._link, max(timeout, 60)))
        _just_seen[self.name] = time.monotonic(), self.seen

    def _confirm_files(self) -> None:
        """Raise if a new pod lacks the last one's files. It runs a moment before it says so."""
        resumed = [e for e in self.seen if scripts.RESUMING in pods.container_of(e.pod)["env"]]
        try:
            parallel.map_all(
                lambda node: self.place.run(node.id, scripts.HAS_FILES, b"", _SIGNAL_SECONDS),
                resumed,
            )
        except errors.CloudError:
            for _ in waiting.poll(_SIGNAL_SECONDS, 0.2, 1):
                self._check_files(self.pods())

    def _check_files(self, found: Sequence[Object]) -> None:
        for pod in found:
            if nodes.last_words(pod) == scripts.PURGED:
                raise errors.BadHost(
                    f"The files of {pod['metadata']['name']} are no longer on the volume claim "
                    f"{self.provider['workdir_claim']}.",
                    "A lost node is never replaced. Run `sky-ext down`, and launch again.",
                )

    def _link(self, timeout: float) -> None:
        head, secret = self.seen[0], unprivileged.new_secret()
        address = head.pod["status"]["podIP"]

        def link(node: Node) -> str:
            rank = node.rank or 0
            call = scripts.link_call(self.name, rank, self.size, secret, address)
            return self.place.run(node.id, scripts.linking(rank, self.size), call, timeout)

        said = parallel.map_all(link, self.seen)
        # The launcher is about to learn why a boot has failed.
        if scripts.LINKED in said[0] or not all(scripts.UNLINKED in each for each in said):
            return
        if scripts.LINKED not in self.place.run(
            head.id, scripts.awaiting_workers(self.size), b"", 90
        ):
            raise errors.Unsupported(
                f"On {self.place.title}, a worker cannot reach the head's pod at {address}, port "
                f"{scripts.link_port(self.name)}.",
                f"A network policy must let pods with the label {pods.CLUSTER} reach each other.",
            )

    def _make(self, kind: str, body: Object) -> None:
        try:
            self.place.create(kind, body)
        except Refusal as refusal:
            if refusal.reason != "AlreadyExists":
                raise

    def give_login(self, config: ProvisionConfig) -> None:
        """Store the registry login for the pull, in the place of one that may have expired."""
        if config.registry_login and self.provider["has_login"]:
            if not config.create_missing:
                self.place.delete("secrets", self.name)
            secret = pods.login_secret(self.name, self.size, config.registry_login)
            retry_through_outage(partial(self._make, "secrets", secret))

    def lately(self) -> Sequence[Node]:
        at, seen = _just_seen.pop(self.name, (0.0, ()))
        return seen if seen and time.monotonic() - at < _FRESH_SECONDS else self.nodes()

    # Stopping and deleting

    def stop(self, node: Node) -> None:
        """Have a pod end itself. Its record stays, with its last words, until a start or `down`."""
        if not self.has_claim:
            raise errors.Unsupported(f"Without a volume claim, a stop would delete {node.label}.")
        if node.pod and not nodes.has_ended(node.pod) and not self._signal(node.pod, scripts.STOP):
            self.delete(node)

    def stopping(self, node: Node) -> kit.Outlook:
        # A shell that has only just started does not hear the signal yet.
        if node.state is InstanceState.RUNNING and time.monotonic() - self._began > _SIGNAL_SECONDS:
            self.delete(node)
        return super().stopping(node)

    def delete(self, node: Node) -> None:
        self.place.delete("pods", node.id)

    def _signal(self, pod: Object, script: str) -> bool:
        """Tell a pod to end itself, which is quick and gives its jobs no notice of an eviction."""
        if not nodes.is_running(pod):
            return False
        try:
            self.place.run(pod["metadata"]["name"], script, b"", _SIGNAL_SECONDS)
        except errors.CloudError as error:
            return "exit code 137" in error.message  # The pod has ended this command too.
        return True

    def terminate(self, worker_only: bool) -> None:
        if worker_only:
            raise errors.Unsupported("The workers of a Kubernetes cluster go only with their head.")
        found, marker = self.pods(), self.marker()
        by_rank = nodes.ranked(found)
        signalled = parallel.map_all(lambda pod: self._signal(pod, scripts.DOWN), by_rank.values())
        if self.has_claim and any(signalled):
            by_rank |= nodes.ranked(self._await_removal())
        begun = [pod for pod in by_rank.values() if nodes.has_begun(pod)]
        is_removed = list(map(nodes.has_no_files, begun))
        removal.clear_pods(self.place, self.name, [pod["metadata"]["name"] for pod in found])
        if marker and sum(is_removed) < self.size:
            self._sweep(json.loads(marker["data"]["sweeper"]))
        elif self.has_claim and not all(is_removed):
            self._sweep(pods.sweeper(self.name, begun[0]))
        if self.provider["has_login"]:
            self.place.delete("secrets", self.name)
        if marker:
            self.place.delete("configmaps", self.name)

    def _sweep(self, sweeper: Object) -> None:
        removal.sweep(self.place, self.name, self.provider["workdir_claim"], sweeper, self._admit)

    def _await_removal(self) -> list[Object]:
        """Give the pods a moment to remove their own files. A sweeper takes what they leave."""
        began = time.monotonic()
        with closing(self.watch):
            while time.monotonic() - began < _SIGNAL_SECONDS:
                if not any(map(nodes.is_running, found := self.watch.pods())):
                    break
                self.watch.await_change(0.5)
        return found


LIFECYCLE = kit.Lifecycle(Cluster)


def node_setup(
    cluster_name_on_cloud: str, offer: Offer, request: OfferRequest, settings: Settings
) -> NodeSetup:
    return scripts.node_setup(bool(offer.details["workdir_claim"]))


def bootstrap_instances(
    region: str, cluster_name_on_cloud: str, config: ProvisionConfig
) -> ProvisionConfig:
    """Record whether there is to be a Secret, since a user with none may not delete Secrets."""
    provider = {**config.provider_config, "has_login": bool(config.registry_login)}
    return replace(config, provider_config=provider)


def run_instances(
    region: str, cluster_name: str, cluster_name_on_cloud: str, config: ProvisionConfig
) -> ProvisionRecord:
    cluster = Cluster(cluster_name_on_cloud, config.provider_config)
    if not config.create_missing:  # The plan has checked those of a new cluster.
        for claim in pods.claims_of(config.node_config["pod"]):
            volumes.check_claim(cluster.place, claim, cluster.size)
    cluster.give_login(config)
    if not config.create_missing:  # Kueue takes no new pod into a group that has finished.
        group = (
            f"{cluster.name}-{os.urandom(2).hex()}",
            sum(map(cluster.needs_start, cluster.nodes())),
        )
        config = replace(config, node_config={**config.node_config, "group": group})
    return LIFECYCLE.run_instances(region, cluster_name, cluster_name_on_cloud, config)


def wait_instances(
    region: str,
    cluster_name_on_cloud: str,
    state: InstanceState,
    provider_config: ProviderConfig,
    timeout: float,
    progress: Progress,
) -> None:
    cluster, began = Cluster(cluster_name_on_cloud, provider_config), time.monotonic()
    cluster.is_starting = state is InstanceState.RUNNING
    with closing(cluster.watch):
        wait = kit.Lifecycle(lambda *_: cluster).wait_instances
        wait(region, cluster_name_on_cloud, state, provider_config, timeout, progress)
    if state is InstanceState.RUNNING:
        cluster.join(timeout - (time.monotonic() - began))


def open_ports(
    cluster_name_on_cloud: str, ports: Sequence[int], provider_config: ProviderConfig
) -> None:
    """Do nothing, since every port of a pod is open to the other pods."""


def read_console(instance_id: str, provider_config: ProviderConfig) -> str:
    return Place.of_cluster(provider_config).log(instance_id)

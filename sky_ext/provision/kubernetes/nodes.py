"""A cluster's pods as `Node`s, with Kubernetes' own words for why one waits or has ended."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from sky_ext import errors, names, parallel
from sky_ext.provision import boot, kit
from sky_ext.provision.instances import (
    CloudCluster,
    InstanceInfo,
    InstanceState,
    PartlyListed,
    ProviderConfig,
)
from sky_ext.provision.kubernetes import account, pods, scripts
from sky_ext.provision.kubernetes.api import NoRight, Object, Place
from sky_ext.provision.kubernetes.patches import CONTAINER, QUEUE
from sky_ext.provision.kubernetes.settings import Settings
from sky_ext.routes import Route

_CHANNELS = 4
_OVERDUE_SECONDS = 30  # A kubelet that has not ended a deleted pod by now is out of touch.
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff")
_HOPELESS_PULL = re.compile(
    r"(?i)not found|unauthorized|denied|forbidden|authorization failed|manifest unknown"
    r"|no match for platform|no basic auth|does not exist"
)
_CANNOT_START = (
    *("InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError"),
    *("CreateContainerError", "RunContainerError", "CrashLoopBackOff"),
)
_LOSSES = ("Preempted", "Evicted", "TaintManagerEviction", "NodeNotReady", "DeadlineExceeded")
_IMAGE_HINT = (
    "Check image_id. A private image needs the task's registry login, or the setting "
    "image_pull_secrets."
)
_START_HINT = "Use an image that has sh, bash and Python 3.8 or newer, and check any pod_config."
_PATCH_HINT = "Check pod_config, and that the Secrets and ConfigMaps that it names exist."
_INIT_HINT = "Mend that init container, which pod_config or the cluster itself has added."
_LOG_LINES = 5


@dataclass(frozen=True, kw_only=True)
class Node(kit.Node):
    """One pod, or the files that one has left on a volume claim."""

    pod: Object = field(default_factory=dict)
    failure: errors.CloudError | None = None  # This is why waiting for it to run is of no use.

    @property
    def is_scheduled(self) -> bool:
        return bool(self.pod.get("spec", {}).get("nodeName"))

    @property
    def is_unschedulable(self) -> bool:
        """Tell whether the scheduler has found no room, and is not making any."""
        is_refused = _condition(self.pod, "PodScheduled").get("reason") == "Unschedulable"
        return is_refused and not self.pod["status"].get("nominatedNodeName")


@dataclass(frozen=True)
class _Reading:
    state: InstanceState
    reason: str
    failure: errors.CloudError | None = None
    warning: str = ""


def selector(cluster: str) -> str:
    return f"{pods.CLUSTER}={cluster}"


def pods_of(place: Place, cluster: str) -> list[Object]:
    """List a cluster's pods. That there are none counts only if the right server says so."""
    if not (found := place.items("pods", labelSelector=selector(cluster))):
        place.confirm()
    return found


def nodes_of(
    place: Place, cluster: str, found: Iterable[Object], marker: Object | None
) -> list[Node]:
    """Return a cluster's nodes by rank. With a marker, a rank that has no pod still has files."""
    by_rank = ranked(found)
    nodes = [
        _node(place, cluster, rank, pod) for rank, pod in by_rank.items() if not has_no_files(pod)
    ]
    size = int(marker["metadata"]["labels"][pods.SIZE]) if marker else 0
    off, reason = InstanceState.STOPPED, "it has no pod, and its files are on the volume claim"
    nodes += [
        Node(
            id=names.node(cluster, rank),
            cluster=cluster,
            rank=rank,
            state=off,
            reason=reason,
            hourly_cost=0.0,
        )
        for rank in range(size)
        if rank not in by_rank
    ]
    return sorted(nodes, key=lambda node: node.rank or 0)


def ranked(found: Iterable[Object]) -> dict[int, Object]:
    """Return the pods that are nodes, by rank."""
    ranks = ((kit.identify(pod["metadata"]["name"]), pod) for pod in found)
    return {node[1]: pod for node, pod in ranks if node}


def is_running(pod: Object) -> bool:
    return pod["status"].get("phase") == "Running" and "running" in _container(pod).get("state", {})


def is_cut_off(pod: Object) -> bool:
    """Tell whether the control plane has overruled the last word of the pod's silent kubelet."""
    return _condition(pod, "Ready").get("status") == "False" and bool(_container(pod).get("ready"))


def has_ended(pod: Object) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed") or bool(last_words(pod))


def has_begun(pod: Object) -> bool:
    container = _container(pod)
    return bool(container.get("state", {}).keys() - {"waiting"} or container.get("lastState"))


def last_words(pod: Object) -> str:
    """Return the message with which a pod has ended itself, or an empty text."""
    ended = _container(pod).get("state", {}).get("terminated", {})
    return _line(ended.get("message", "")) if ended.get("exitCode") == 0 else ""


def has_no_files(pod: Object) -> bool:
    """Tell whether a pod has ended itself with the word that its folder is gone."""
    return last_words(pod) in (scripts.DELETED, scripts.PURGED)


def describe(pod: Object) -> str:
    """Say what a pod is doing, as for one that a wait has given up on."""
    ended = _container(pod).get("state", {}).get("terminated", {})
    return _line(ended.get("message", "")) or _read("", pod).reason


def init_failure(place: Place, pod: Object) -> errors.CloudError | None:
    """Return the error for an init container that keeps failing, with the end of its log."""
    for status in pod["status"].get("initContainerStatuses", ()):
        ended = status.get("lastState", {}).get("terminated")
        if ended and status.get("state", {}).get("waiting", {}).get("reason") == "CrashLoopBackOff":
            text = f"Its init container {status['name']} exits with code {ended.get('exitCode')}"
            with suppress(errors.CloudError):  # The log only explains.
                lines = place.log(pod["metadata"]["name"], status["name"]).splitlines()
                if tail := _line(" ".join(lines[-_LOG_LINES:])[-600:]):
                    text += f", and its log ends: {tail}"
            return errors.InvalidRequest(f"{place.title} cannot start the pod. {text}.", _INIT_HINT)
    return None


def events(place: Place, pod_name: str) -> list[Object]:
    """Return a pod's events, oldest first. They only explain, so a failure gives none."""
    with suppress(errors.CloudError):
        found = place.items("events", fieldSelector=f"involvedObject.name={pod_name}")
        return sorted(
            found, key=lambda each: each.get("lastTimestamp") or each.get("eventTime") or ""
        )
    return []


def in_words(said: Mapping[str, Any]) -> str:
    """Return the reason and the message of an event, a condition or a status."""
    return _line(": ".join(filter(None, (said.get("reason"), said.get("message")))))


def explain_loss(cluster_name_on_cloud: str, provider_config: ProviderConfig) -> str:
    """Say why Kubernetes has taken or restarted pods. Of one that is gone, only events tell."""
    place, cluster = Place.of_cluster(provider_config), cluster_name_on_cloud
    by_rank = ranked(place.items("pods", labelSelector=selector(cluster)))
    reasons: dict[int, str] = {}
    for rank in range(provider_config["num_nodes"]):
        if (pod := by_rank.get(rank)) and last_words(pod) == scripts.PURGED:
            reasons[rank] = f"its files are no longer on the volume claim {pods.claim_of(pod)}"
        elif pod:
            reading = _read(place.title, pod)
            is_ours = last_words(pod) or reading.state in (
                InstanceState.QUEUED,
                InstanceState.PENDING,
            )
            is_up = reading.state is InstanceState.RUNNING
            reasons[rank] = reading.warning or ("" if is_ours or is_up else reading.reason)
        elif len(reasons) < 8:
            said = events(place, names.node(cluster, rank))
            telling = [each for each in said if each.get("reason") in _LOSSES]
            was_killed = any(each.get("reason") == "Killing" for each in said)
            otherwise = "its pod was evicted or deleted" if was_killed else ""
            reasons[rank] = f"its pod is gone ({in_words(telling[-1])})" if telling else otherwise
    texts = [(names.label(rank), text) for rank, text in reasons.items() if text]
    is_alone = provider_config["num_nodes"] == 1
    return "; ".join(text if is_alone else f"on {label}, {text}" for label, text in texts[:3])


def list_clusters(settings: Settings) -> list[CloudCluster]:
    """List by label in the contexts that config.yaml names. A record knows its own context."""
    named = account.named_contexts(settings)
    outcomes = parallel.attempt_all(lambda each: _clusters(account.place_of(each, settings)), named)
    found = {
        each.name_on_cloud: each for some in outcomes if isinstance(some, list) for each in some
    }
    if failures := errors.cloud_failures(outcomes):
        said = " ".join(each.message for each in failures)
        raise PartlyListed(said, failures[0].hint, list(found.values()))
    return list(found.values())


def _clusters(place: Place) -> list[CloudCluster]:
    def listed(kind: str) -> list[Object]:
        try:
            return place.items(kind, labelSelector=pods.CLUSTER)
        except NoRight:
            if kind == "pods":
                raise
            return []  # No launch has had the rights for a workdir claim either.

    all_pods, markers = parallel.map_all(listed, ("pods", "configmaps"))
    by_name: dict[str, list[Object]] = {}
    for each in (*all_pods, *markers):
        if (name := each["metadata"]["labels"][pods.CLUSTER]) == kit.cluster_of(name):
            by_name.setdefault(name, []).append(each)
    return [_cluster(place, name, objects) for name, objects in by_name.items()]


def _cluster(place: Place, name: str, objects: Sequence[Object]) -> CloudCluster:
    found = [each for each in objects if "spec" in each]
    marker = next((each for each in objects if "data" in each), None)
    sample = json.loads(marker["data"]["sweeper"]) if marker else found[0]
    provider = {
        "version": int(objects[0]["metadata"]["labels"][pods.FORMAT]),
        "place": place.to_json(),
        "num_nodes": int(objects[0]["metadata"]["labels"][pods.SIZE]),
        "workdir_claim": pods.claim_of(sample),
        "has_login": {"name": name} in sample["spec"].get("imagePullSecrets", ()),
        "provision_timeout": None,
    }
    nodes = nodes_of(place, name, found, marker)
    ids = {node.id for node in nodes}
    rest = (each["metadata"]["name"] for each in found)
    leftovers = tuple(f"the record of pod {each}" for each in rest if each not in ids)
    return CloudCluster(name, place.context, provider, kit.statuses(nodes), leftovers)


def _node(place: Place, cluster: str, rank: int, pod: Object) -> Node:
    name, reading = pod["metadata"]["name"], _read(place.title, pod)
    limits = pods.container_of(pod).get("resources", {}).get("limits", {})
    hint = f"See whether {place.typed(f'exec {name} -- true')} works."
    info = InstanceInfo(
        name,
        pod["status"].get("podIP", ""),
        started=_container(pod).get("containerID"),
        route=Route(
            place.entrance(name, scripts.ENTER),
            from_head=scripts.from_head(rank),
            for_bulk=place.bulk_entrance(name, scripts.ENTER),
            channels=_CHANNELS,
            hint=hint,
        ),
        has_open_ports=True,
        devices=None if any(each.endswith("/gpu") for each in limits) else (),
    )
    return Node(
        id=name,
        cluster=cluster,
        rank=rank,
        state=reading.state,
        reason=reading.reason,
        hourly_cost=0.0,
        info=info,
        ends_at=None if has_ended(pod) else _ends_at(pod),
        warning=reading.warning,
        pod=pod,
        failure=reading.failure,
    )


def _read(title: str, pod: Object) -> _Reading:
    """Tell what a pod is doing."""
    has_claim, container = bool(pods.claim_of(pod)), _container(pod)
    deleted_by = pod["metadata"].get("deletionTimestamp")
    if has_ended(pod):
        return _ended(title, pod)
    if deleted_by and (
        not is_running(pod) or time.time() > _seconds(deleted_by) + _OVERDUE_SECONDS
    ):
        state = InstanceState.STOPPING if has_claim else InstanceState.DELETING
        return _Reading(state, _taken(pod), errors.OfferUnavailable(f"On {title}, {_taken(pod)}."))
    if not pod["spec"].get("nodeName"):
        return _Reading(InstanceState.QUEUED, _unscheduled(pod))
    if deleted_by:  # Its jobs have had their notice, and their work can still be fetched.
        failure = errors.OfferUnavailable(f"On {title}, {_taken(pod)}.")
        return _Reading(InstanceState.RUNNING, _taken(pod), failure, _taken(pod))
    killed = container.get("state", {}).get("terminated") or container.get("lastState", {}).get(
        "terminated"
    )
    warning = f"its container {_killed(pod, killed)}" if killed else ""
    if is_running(pod):
        silence = f"its node {pod['spec']['nodeName']} is not ready" if is_cut_off(pod) else ""
        warning = silence or (warning and f"{warning}, and Kubernetes restarted it")
        return _Reading(InstanceState.RUNNING, "Running", warning=warning)
    return _starting(title, pod, warning)


def _starting(title: str, pod: Object, warning: str) -> _Reading:
    statuses = (*pod["status"].get("initContainerStatuses", ()), _container(pod))
    status: Object = next((each for each in statuses if each.get("state", {}).get("waiting")), {})
    waiting = status["state"]["waiting"] if status else {"reason": "Scheduled"}
    text, failure = ", as ".join(filter(None, (in_words(waiting), warning))), None
    reason = waiting.get("reason")
    if reason in _PULL_FAILURES and _HOPELESS_PULL.search(text):
        failure = errors.InvalidRequest(f"{title} cannot pull the image. {text}.", _IMAGE_HINT)
    elif reason in _CANNOT_START:
        hint = _START_HINT if status["name"] == CONTAINER else _INIT_HINT
        hint = _PATCH_HINT if reason == "CreateContainerConfigError" else hint
        failure = errors.InvalidRequest(f"{title} cannot start the pod. {text}.", hint)
    return _Reading(InstanceState.PENDING, text, failure, warning)


def _ended(title: str, pod: Object) -> _Reading:
    has_claim, said = bool(pods.claim_of(pod)), last_words(pod)
    if said == scripts.STOPPED and has_claim:
        return _Reading(InstanceState.STOPPED, "stopped")
    if said.startswith(boot.FAILED_MARK):
        why = said.removeprefix(boot.FAILED_MARK)
        failure = errors.InvalidRequest(f"The pod on {title} cannot be set up: {why}.", _START_HINT)
        return _Reading(InstanceState.STOPPED if has_claim else InstanceState.FAILED, why, failure)
    ended = _container(pod).get("state", {}).get("terminated")
    if pod["status"].get("reason"):
        text = f"Kubernetes has ended its pod ({in_words(pod['status'])})"
    elif pod["metadata"].get("deletionTimestamp") or _condition(pod, "DisruptionTarget"):
        text = _taken(pod)
    else:
        text = f"its container {_killed(pod, ended)}" if ended else "its pod has ended"
    state = InstanceState.PREEMPTED if has_claim else InstanceState.FAILED
    return _Reading(state, text, errors.OfferUnavailable(f"On {title}, {text}."))


def _taken(pod: Object) -> str:
    disruption = _condition(pod, "DisruptionTarget")
    if disruption.get("status") == "True":
        return f"its pod was evicted ({in_words(disruption)})"
    return "its pod was deleted"


def _killed(pod: Object, ended: Mapping[str, Any]) -> str:
    if ended.get("reason") != "OOMKilled":
        return f"ended with code {ended.get('exitCode')} ({in_words(ended)})"
    limit = pods.container_of(pod).get("resources", {}).get("limits", {}).get("memory")
    where = f"at its limit of {limit}" if limit else "with its node short of memory"
    return f"ran out of memory (OOMKilled, {where}; the task's `memory` asks for more)"


def _unscheduled(pod: Object) -> str:
    if gates := [each["name"] for each in pod["spec"].get("schedulingGates", ())]:
        queue = pod["metadata"]["labels"].get(QUEUE)
        waits = f"it waits in Kueue's queue {queue}" if queue else "it waits to be let through"
        return f"SchedulingGated: {waits} ({', '.join(gates)})"
    said = in_words(_condition(pod, "PodScheduled")) or "the scheduler has yet to place it"
    # The rest repeats the same nodes, as those on which preemption would not help.
    return re.sub(r"\.? (no new claims to deallocate, )?preemption: .*", "", said)


def _ends_at(pod: Object) -> float | None:
    if not ((seconds := pod["spec"].get("activeDeadlineSeconds")) and pod["spec"].get("nodeName")):
        return None
    began = pod["status"].get("startTime") or _condition(pod, "PodScheduled").get(
        "lastTransitionTime"
    )
    return _seconds(began or pod["metadata"]["creationTimestamp"]) + float(seconds)


def _container(pod: Object) -> Object:
    statuses = pod["status"].get("containerStatuses", ())
    return next((each for each in statuses if each["name"] == CONTAINER), {})


def _condition(pod: Object, kind: str) -> Object:
    conditions = pod.get("status", {}).get("conditions", ())
    return next((each for each in conditions if each["type"] == kind), {})


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp.replace("Z", "+00:00")).timestamp()


def _line(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())))[:600].rstrip(".")

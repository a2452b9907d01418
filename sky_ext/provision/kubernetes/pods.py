"""Makes the manifests of a cluster's objects, and adapts a pod to what its namespace demands."""

from __future__ import annotations

import base64
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sky_ext import names
from sky_ext.provision.kubernetes import scripts
from sky_ext.provision.kubernetes.api import Object
from sky_ext.provision.kubernetes.patches import CONTAINER, QUEUE, merged
from sky_ext.task.spec import RegistryLogin

CLUSTER, RANK, SIZE = "sky-ext/cluster", "sky-ext/rank", "sky-ext/size"
FORMAT = "sky-ext/format"  # It is the version of these labels, and of the ConfigMap.
_CLAIM_VOLUME = "sky-ext-claim"
_KUEUE = "kueue.x-k8s.io"
_USER_ID = 1000
_RESTRICTED = {
    "securityContext": {
        "runAsNonRoot": True,
        "runAsUser": _USER_ID,
        "runAsGroup": _USER_ID,
        "seccompProfile": {"type": "RuntimeDefault"},
    },
    "containers": [
        {"securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}}
    ],
}
_WANTS_NO_ROOT = re.compile(r"violates PodSecurity|runAsNonRoot")
_WANTS_LIMITS = re.compile(
    r"must specify limits\.|No limit is specified|no limit is specified|limit to request ratio"
    r"|must be less than or equal to (cpu|memory|ephemeral-storage) limit"
)


@dataclass(frozen=True)
class Shape:
    """What the plan asks of one pod."""

    image: str
    requests: Mapping[str, str]
    limits: Mapping[str, str]
    gpu_resource: str | None
    selector: Mapping[str, str]
    grace_seconds: int
    workdir_claim: str | None
    claims: Mapping[str, str] = field(default_factory=dict)  # These are by mount path.


def planned(shape: Shape, patches: Sequence[Mapping[str, Any]]) -> Object:
    """Return what all of a cluster's pods have in common."""
    volumes: list[Object] = [
        {"name": "sky-ext-pod", "emptyDir": {}},
        {"name": "dshm", "emptyDir": {"medium": "Memory"}},  # Otherwise it has 64 MB.
    ]
    mounts = {scripts.POD: "sky-ext-pod", "/dev/shm": "dshm"}
    # The kubelet hangs on a pod that has one claim as two volumes.
    by_claim = {shape.workdir_claim: _CLAIM_VOLUME} if shape.workdir_claim else {}
    for path, claim in shape.claims.items():
        mounts[path] = by_claim.setdefault(claim, f"sky-ext-volume-{len(by_claim)}")
    mounts |= {scripts.CLAIM: _CLAIM_VOLUME} if shape.workdir_claim else {}
    volumes += [{"name": n, "persistentVolumeClaim": {"claimName": c}} for c, n in by_claim.items()]
    # torchrun would give the others this pod's name, which they cannot look up.
    env: list[Object] = [
        {"name": "PET_LOCAL_ADDR", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    ]
    if not shape.gpu_resource:  # NVIDIA's images ask for all of a node's GPUs by this.
        env.append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})
    container = {
        "name": CONTAINER,
        "image": shape.image,
        "env": env,
        "resources": {"requests": dict(shape.requests), "limits": dict(shape.limits)},
        "volumeMounts": [{"name": name, "mountPath": path} for path, name in mounts.items()],
        "lifecycle": {
            "preStop": {"exec": {"command": _sh(scripts.before_stop(shape.grace_seconds))}}
        },
    }
    tolerated = filter(None, [shape.gpu_resource])
    pod: Object = {
        "metadata": {
            "labels": {"app.kubernetes.io/managed-by": "sky-ext"},
            "annotations": {
                "karpenter.sh/do-not-disrupt": "true",
                "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
            },
        },
        "spec": {
            # After an out-of-memory kill the container starts again, and its files are still there.
            "restartPolicy": "OnFailure",
            "terminationGracePeriodSeconds": shape.grace_seconds,
            "enableServiceLinks": False,
            "nodeSelector": dict(shape.selector),
            "tolerations": [{"key": key, "operator": "Exists"} for key in tolerated],
            "volumes": volumes,
            "containers": [container],
        },
    }
    for patch in patches:
        pod = merged(pod, patch)
    pod["spec"].setdefault("automountServiceAccountToken", "serviceAccountName" in pod["spec"])
    _keep_within_limits(pod, patches)
    return pod


def _keep_within_limits(pod: Object, patches: Sequence[Mapping[str, Any]]) -> None:
    """Drop our requests for what a patch only limits, since Kubernetes then requests the limit."""
    given: Object = {}
    for patch in patches:
        for container in patch.get("spec", {}).get("containers", ()):
            given = merged(given, container.get("resources", {}))
    for name in given.get("limits", {}).keys() - given.get("requests", {}).keys():
        container_of(pod)["resources"]["requests"].pop(name, None)


def of_node(
    cluster: str, rank: int, provider: Mapping[str, Any], node: Mapping[str, Any]
) -> Object:
    """Return one node's pod, from the template's two sections."""
    name, pod = names.node(cluster, rank), node["pod"]
    own = _metadata(cluster, name, provider["num_nodes"], {RANK: str(rank)})
    container = {
        "command": _sh(node["command"]),
        "env": [{"name": scripts.NODE_VARIABLE, "value": name}],
    }
    spec: Object = {"containers": [container]}
    if provider["has_login"]:
        spec["imagePullSecrets"] = [{"name": cluster}]
    if node["deadline"]:
        sites = pod["spec"].get("activeDeadlineSeconds", math.inf)
        spec["activeDeadlineSeconds"] = min(math.ceil(node["deadline"]), sites)
    group, size = node.get("group") or (cluster, provider["num_nodes"])
    pod = merged(pod, {"metadata": {"labels": dict(node["labels"])}})
    if QUEUE in pod["metadata"]["labels"] and size > 1:
        own["labels"][f"{_KUEUE}/pod-group-name"] = group
        own["annotations"] = {
            f"{_KUEUE}/pod-group-total-count": str(size),
            f"{_KUEUE}/retriable-in-group": "false",  # Otherwise a failed group keeps its quota.
        }
    return dict(merged(pod, {"apiVersion": "v1", "kind": "Pod", "metadata": own, "spec": spec}))


def adapted(pod: Object, refusal: str) -> Object | None:
    """Return the pod as a namespace that has refused it in these words may take it, or None.

    What the user's patch has set stays as it is.
    """
    result = pod
    if _WANTS_NO_ROOT.search(refusal):
        result = merged({"spec": _RESTRICTED}, result)
    if _WANTS_LIMITS.search(refusal):
        limits = {"resources": {"limits": container_of(pod)["resources"]["requests"]}}
        result = merged({"spec": {"containers": [limits]}}, result)
    return None if result == pod else result


def login_secret(cluster: str, size: int, login: RegistryLogin) -> Object:
    token = base64.b64encode(f"{login.username}:{login.password}".encode()).decode()
    server = "https://index.docker.io/v1/" if login.server in ("", "docker.io") else login.server
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": _metadata(cluster, cluster, size),
        "type": "kubernetes.io/dockerconfigjson",
        "stringData": {".dockerconfigjson": json.dumps({"auths": {server: {"auth": token}}})},
    }


def marker(cluster: str, size: int, pod: Object) -> Object:
    """Return the ConfigMap that stands for a cluster's files on a claim, with or without pods."""
    data = {"sweeper": json.dumps(sweeper(cluster, pod))}
    metadata = _metadata(cluster, cluster, size)
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def sweeper(cluster: str, pod: Object) -> Object:
    """Return a small pod that removes the cluster's files from its claim, as the same user."""
    ours, spec = container_of(pod), pod["spec"]
    small = {"cpu": "100m", "memory": "256Mi"}
    container: Object = {
        **{key: ours[key] for key in ("name", "image", "securityContext") if key in ours},
        "command": _sh(scripts.sweeping(cluster)),
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "resources": {"requests": small, "limits": small},
        "volumeMounts": [{"name": _CLAIM_VOLUME, "mountPath": scripts.CLAIM}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    same = ("securityContext", "tolerations", "imagePullSecrets", "serviceAccountName")
    labels = {
        key: value
        for key, value in pod["metadata"]["labels"].items()
        if key == QUEUE or not (key == RANK or key.startswith(_KUEUE))
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": f"{cluster}-sweep", "labels": labels},
        "spec": {
            **{key: spec[key] for key in same if key in spec},
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": 1,
            "volumes": [each for each in spec["volumes"] if each["name"] == _CLAIM_VOLUME],
            "containers": [container],
        },
    }


def container_of(pod: Object) -> Object:
    """Return the node's own container. A webhook may have put others before it."""
    return dict(next(each for each in pod["spec"]["containers"] if each["name"] == CONTAINER))


def claims_of(pod: Object) -> list[str]:
    sources = (each.get("persistentVolumeClaim") for each in pod["spec"]["volumes"])
    return [each["claimName"] for each in sources if each]


def claim_of(pod: Object) -> str | None:
    """Return the claim that holds a pod's workdir, if one does."""
    found = (each for each in pod["spec"].get("volumes", ()) if each["name"] == _CLAIM_VOLUME)
    return next((each["persistentVolumeClaim"]["claimName"] for each in found), None)


def _metadata(cluster: str, name: str, size: int, more: Mapping[str, str] | None = None) -> Object:
    return {
        "name": name,
        "labels": {CLUSTER: cluster, SIZE: str(size), FORMAT: "1", **(more or {})},
    }


def _sh(script: str) -> list[str]:
    return ["/bin/sh", "-c", script]

"""Lays the user's changes over a pod's manifest, and refuses those that a node cannot live with."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

CONTAINER = "node"
QUEUE = "kueue.x-k8s.io/queue-name"
_OUR_CONTAINER = (None, CONTAINER, "ray-node")  # The last is SkyPilot's name for it.
# Settings arrive as text. Under these keys it stays text, and elsewhere Kubernetes wants a type.
_TEXT = re.compile(
    r"labels|annotations|nodeSelector|matchLabels|limits|requests|volumeAttributes|options"
    r"|values?|args|command|key|name|path|image|user|hostname|subdomain|sizeLimit|divisor|prefix"
    r"|share|server|level|\w+(Name|Path|Key|ID|Handle)"
)
_RESERVED_IN_SPEC = {
    "restartPolicy": "a pod ends itself by exiting, and keeps its files when it is killed",
    "shareProcessNamespace": "a pod ends itself through its own process 1",
    "hostPID": "a pod ends itself through its own process 1",
    "terminationGracePeriodSeconds": "the setting `notice` sets it",
}
_RESERVED_IN_CONTAINER = {
    "command": "the task's setup and run say what runs",
    "args": "the task's setup and run say what runs",
    "image": "the task's image_id or the setting `image` sets it",
    "restartPolicy": _RESERVED_IN_SPEC["restartPolicy"],
    "terminationMessagePath": "sky-ext reads it to learn why a pod ended",
}
_GPU = re.compile(r"(nvidia|amd)\.com/gpu")


def typed(value: Any, key: str = "") -> Any:
    """Turn the texts of a patch into the numbers and booleans that they stand for."""
    if _TEXT.fullmatch(key):
        return value
    if isinstance(value, Mapping):
        return {name: typed(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [typed(item, key) for item in value]
    if str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    if key.lower().endswith("mode") and re.fullmatch(r"0o?[0-7]+", str(value)):
        return int(value, 8)
    return int(value) if re.fullmatch(r"-?[0-9]{1,18}", str(value)) else value


def merged(base: Any, patch: Any, key: str = "") -> Any:
    """Merge mappings by key, and lists of mappings by each item's name or path."""
    if isinstance(base, Mapping) and isinstance(patch, Mapping):
        over = {name: merged(base.get(name), item, name) for name, item in patch.items()}
        return {**base, **over}
    if not (_holds_mappings(base) and _holds_mappings(patch)):
        return patch
    result = list(base)
    for item in patch:
        same = (at for at, old in enumerate(result) if _identity(old, key) == _identity(item, key))
        if (at := next(same, None)) is None:
            result.append(item)
        elif key == "containers" and _is_ours(item):
            result[at] = {**merged(result[at], item), "name": CONTAINER}
        else:  # Two sources of one volume or one variable would be invalid.
            result[at] = merged(result[at], item) if key.endswith("ontainers") else item
    return result


def check(patch: Mapping[str, Any]) -> None:
    """Raise `ValueError` if a patch is no part of a pod, or changes what a node depends on."""
    if other := patch.keys() - {"metadata", "spec"}:
        raise ValueError(f"pod_config has `metadata` and `spec`, and not {min(other)!r}")
    metadata, spec = (_mapping(patch, key) for key in ("metadata", "spec"))
    if other := metadata.keys() - {"labels", "annotations"}:
        raise ValueError(f"pod_config.metadata has labels and annotations, and not {min(other)!r}")
    for name in (*_mapping(metadata, "labels"), *_mapping(metadata, "annotations")):
        if name.startswith("sky-ext/"):
            raise ValueError(f"{name} cannot be set, since sky-ext finds its pods by it")
    _refuse(spec, _RESERVED_IN_SPEC, "spec")
    if not _holds_mappings(containers := spec.get("containers", [])):
        raise ValueError("pod_config.spec.containers must be a list of containers")
    for container in containers:
        if not _is_ours(container):
            raise ValueError(
                f"the container {container['name']!r} would keep the pod and its GPUs after the "
                "node has ended. Leave the name out to change the node's own, or make it a sidecar "
                "under initContainers with `restartPolicy: Always`"
            )
        _refuse(container, _RESERVED_IN_CONTAINER, "container")
        _refuse(_mapping(container, "lifecycle"), {"preStop": "it gives jobs their notice"}, "hook")
        resources = _mapping(container, "resources")
        if any(
            map(_GPU.fullmatch, (*_mapping(resources, "limits"), *_mapping(resources, "requests")))
        ):
            raise ValueError("pod_config cannot ask for GPUs, since the task's accelerators do")


def _refuse(given: Mapping[str, Any], reserved: Mapping[str, str], part: str) -> None:
    for key, why in reserved.items():
        if given.get(key):
            raise ValueError(f"pod_config cannot set the {part}'s {key}, since {why}")


def _mapping(parent: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    if not isinstance(found := parent.get(key, {}), Mapping):
        raise ValueError(f"{key} in pod_config must have `key: value` lines under it")
    return found


def _holds_mappings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)


def _is_ours(container: Mapping[str, Any]) -> bool:
    return container.get("name") in _OUR_CONTAINER


def _identity(item: Mapping[str, Any], key: str) -> object:
    if key == "containers" and _is_ours(item):
        return CONTAINER
    return item.get("mountPath") or item.get("name") or item

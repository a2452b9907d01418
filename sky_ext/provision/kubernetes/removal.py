"""Removes a cluster's pods and its folders on a volume claim, and sees them gone."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from sky_ext import errors, waiting
from sky_ext.provision import kit
from sky_ext.provision.kubernetes import nodes
from sky_ext.provision.kubernetes.api import Object, Place
from sky_ext.provision.retry import Transient, retry_through_outage

_REMOVAL_SECONDS = 1800.0  # A shared file system deletes many small files slowly.
_SILENCE_SECONDS = 5.0
_SWEEPER_START_SECONDS = 300.0


def clear_pods(place: Place, cluster: str, doomed: Sequence[str]) -> None:
    """Delete pods, and see them gone. Only their kubelet can confirm that they have ended."""
    is_first, began = True, time.monotonic()

    def remaining() -> list[kit.Doomed]:
        nonlocal is_first
        if is_first:
            is_first, left = False, dict.fromkeys(doomed, "")
        else:
            found = [e for e in nodes.pods_of(place, cluster) if e["metadata"]["name"] in doomed]
            is_late = time.monotonic() - began > _SILENCE_SECONDS
            if found and is_late and all(map(nodes.is_cut_off, found)):
                raise errors.CloudUnreachable("Its node is not ready, and so cannot end it.")
            left = {e["metadata"]["name"]: e["spec"].get("nodeName", "") for e in found}
        return [
            kit.Doomed(
                name,
                f"pod {name}{host and f' on {host}'}",
                partial(place.delete, "pods", name),
            )
            for name, host in left.items()
        ]

    hint = (
        "A pod stays until its node is back or is removed. If you know that the node is off, "
        f"run {place.typed('delete pod NAME --force')}."
    )
    try:
        kit.delete_and_confirm(place.title, remaining)
    except errors.TeardownIncomplete as error:  # A managed job shows the message without its hint.
        raise errors.TeardownIncomplete(f"{error.message}\n{hint}", "Then try again.") from error


def sweep(
    place: Place, cluster: str, claim: str, sweeper: Object, admit: Callable[[Object], None]
) -> None:
    """Remove the cluster's folders from its claim, with a pod that holds no GPU."""
    name = sweeper["metadata"]["name"]
    with suppress(errors.CredentialsRejected):
        if not place.get("persistentvolumeclaims", claim):
            return
    try:
        retry_through_outage(partial(admit, sweeper))
        problem = _await_sweeper(place, name)
    except (errors.InvalidRequest, errors.OfferUnavailable) as error:
        problem = error.message.rstrip(".")
    clear_pods(place, cluster, [name])
    if problem:
        raise errors.TeardownIncomplete(
            f"Its pods are gone, but its files in .sky-ext/{cluster}-* on the volume claim "
            f"{claim} are not. The pod that removes them: {problem}.",
            "Run the command again once that is mended.",
        )


def _await_sweeper(place: Place, name: str) -> str:
    """Return why the sweeper has failed, or nothing once it has succeeded."""
    began = time.monotonic()
    for _ in waiting.poll(_REMOVAL_SECONDS, 0.2, 2):
        with suppress(Transient):
            if not (pod := place.get("pods", name)):
                return "it was deleted"
            if pod["status"].get("phase") == "Succeeded":
                return ""
            is_late = time.monotonic() - began > _SWEEPER_START_SECONDS
            if nodes.has_ended(pod) or (is_late and not nodes.is_running(pod)):
                return nodes.describe(pod)
    return f"it had not finished after {_REMOVAL_SECONDS:.0f} s"

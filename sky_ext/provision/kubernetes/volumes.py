"""Existing volume claims, as volumes. They are the user's own, so none is made or deleted."""

from __future__ import annotations

import math

from sky_ext import errors, parallel
from sky_ext.provision.kubernetes import account, hardware
from sky_ext.provision.kubernetes.api import NoRight, Object, Place
from sky_ext.provision.kubernetes.settings import Settings
from sky_ext.provision.offers import Volume

_KIND = "persistentvolumeclaims"


def list_volumes(settings: Settings) -> list[Volume]:
    def volumes_of(context: str) -> list[Volume]:
        place = account.place_of(context, settings)
        return [_volume(place, claim) for claim in place.items(_KIND)]

    found = parallel.map_all(volumes_of, account.contexts_for(None, settings))
    return [volume for some in found for volume in some]


def create_volume(name_on_cloud: str, size_gb: int, zone: str, settings: Settings) -> Volume:
    raise errors.Unsupported(
        "sky-ext makes no volume claim, since its class and modes depend on the site.",
        "Make one with kubectl, then give it a name with `--infra k8s --id CLAIM`.",
    )


def delete_volume(volume_id: str, settings: Settings) -> None:
    raise errors.Unsupported(
        f"sky-ext did not make the claim {volume_id}, and so does not delete it.",
        "Forget it with --purge. `kubectl delete pvc` deletes it.",
    )


def claim_name(volume: Volume, place: Place) -> str:
    """Return a volume's claim. One of that name in another namespace would hold other data."""
    if volume.id != _id(place, volume.name):
        raise errors.Unsupported(
            f"The volume {volume.id} is not in the namespace {place.namespace} of {place.title}."
        )
    return volume.name


def check_claim(place: Place, name: str, num_nodes: int) -> None:
    """Raise if pods would wait for ever for this claim."""
    try:
        claim = place.get(_KIND, name)
    except NoRight:  # The scheduler will say if it is missing.
        return
    if not claim:
        raise errors.Unsupported(
            f"The namespace {place.namespace} of {place.title} has no volume claim named {name!r}.",
            f"{place.typed('get pvc')} lists them.",
        )
    if claim["metadata"].get("deletionTimestamp"):
        raise errors.Unsupported(
            f"Somebody has deleted the volume claim {name}, and it goes with its last pod.",
            "To keep its data, have an administrator set its volume's reclaim policy to Retain.",
        )
    modes = claim["spec"].get("accessModes", ())
    if num_nodes > 1 and not any(mode.endswith("Many") for mode in modes):
        raise errors.Unsupported(
            f"The volume claim {name} is {', '.join(modes)}, so several nodes cannot mount it.",
            "Use one that is ReadWriteMany.",
        )


def _volume(place: Place, claim: Object) -> Volume:
    name = claim["metadata"]["name"]
    size = claim["spec"].get("resources", {}).get("requests", {}).get("storage", "0")
    return Volume(
        _id(place, name), name, place.context, math.ceil(hardware.quantity(size) / 2**30), 0.0
    )


def _id(place: Place, name: str) -> str:
    return f"{place.context}/{place.namespace}/{name}"

"""Network volumes: storage in one data centre that outlives pods."""

from __future__ import annotations

import functools

from sky_ext.errors import InvalidRequest
from sky_ext.provision import kit
from sky_ext.provision.offers import Volume
from sky_ext.provision.runpod.account import Settings
from sky_ext.provision.runpod.api import VOLUMES, Api, Json, read_named
from sky_ext.provision.runpod.catalog import data_centers_in, is_data_center, volume_price
from sky_ext.provision.runpod.nodes import list_pods

SIZES_GB = range(10, 4097)


def create_volume(name_on_cloud: str, size_gb: int, zone: str, settings: Settings) -> Volume:
    """Create a volume, or adopt the one that already has this name."""
    zone = zone.upper()
    if size_gb not in SIZES_GB:
        raise InvalidRequest(
            f"A RunPod network volume cannot have {size_gb} GB.",
            f"Choose a size from {SIZES_GB[0]} to {SIZES_GB[-1]} GB.",
        )
    if not is_data_center(zone):
        near = data_centers_in(zone) or ["EU-RO-1", "US-KS-2"]
        raise InvalidRequest(
            f"A RunPod network volume lives in one data centre, and {zone!r} names none.",
            f"Name one, such as {', '.join(near)}.",
        )
    api = Api()

    def namesakes() -> list[Volume]:
        return [
            volume for volume in api.listing(VOLUMES, read_volume) if volume.name == name_on_cloud
        ]

    if existing := namesakes():
        return existing[0]
    made = kit.create_once(
        lambda: api.create(VOLUMES, {"name": name_on_cloud, "size": size_gb, "dataCenter": zone}),
        lambda: [volume.id for volume in namesakes()],
        functools.partial(api.delete, VOLUMES),
    )
    return Volume(made, name_on_cloud, zone, size_gb, volume_price(size_gb))


def list_volumes(settings: Settings) -> list[Volume]:
    return Api().listing(VOLUMES, read_volume)


def delete_volume(volume_id: str, settings: Settings) -> None:
    """Delete a volume and see it gone, or refuse while a pod uses it."""
    api = Api()
    if users := [pod for pod in list_pods(api) if volume_id in pod.volume_ids]:
        raise InvalidRequest(
            f"Volume {volume_id} is in use by "
            + ", ".join(f"{pod.name} (pod {pod.id}, {pod.reason})" for pod in users)
            + ".",
            "Delete those pods first: a stopped one still needs its volume.",
        )

    def remaining() -> list[kit.Doomed]:
        delete = functools.partial(api.delete, VOLUMES, volume_id)
        return [
            kit.Doomed(item.id, f"volume {item.id} (${item.hourly_cost:.3f}/h)", delete)
            for item in api.listing(VOLUMES, read_volume)
            if item.id == volume_id
        ]

    kit.delete_and_confirm("RunPod", remaining)


def read_volume(reply: Json) -> Volume:
    size = int(reply["size"])
    return Volume(*read_named(reply), reply["dataCenter"], size, volume_price(size))

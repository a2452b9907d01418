"""Network volumes: storage in one data centre that outlives pods."""

from __future__ import annotations

import functools

from sky_ext.errors import InvalidRequest
from sky_ext.provision import kit
from sky_ext.provision.offers import Volume
from sky_ext.provision.runpod import places, storage
from sky_ext.provision.runpod.api import VOLUMES, Api
from sky_ext.provision.runpod.settings import Settings

SIZES_GB = range(10, 4097)


def create_volume(name_on_cloud: str, size_gb: int, zone: str, settings: Settings) -> Volume:
    zone = zone.upper()
    if size_gb not in SIZES_GB:
        raise InvalidRequest(
            f"A RunPod network volume cannot have {size_gb} GB.",
            f"Choose a size from {SIZES_GB[0]} to {SIZES_GB[-1]} GB.",
        )
    if not places.is_data_center(zone):
        near = places.known_in(zone) or ["EU-RO-1", "US-KS-2"]
        raise InvalidRequest(
            f"A RunPod network volume lives in one data centre, and {zone!r} names none.",
            f"Name one, such as {', '.join(near)}.",
        )
    api = Api()

    def namesakes() -> list[Volume]:
        return [volume for volume in api.volumes() if volume.name == name_on_cloud]

    if existing := namesakes():
        return existing[0]
    made = kit.create_once(
        lambda: api.create(VOLUMES, {"name": name_on_cloud, "size": size_gb, "dataCenter": zone}),
        lambda: [volume.id for volume in namesakes()],
        functools.partial(api.delete, VOLUMES),
    )
    return Volume(made, name_on_cloud, zone, size_gb, storage.volume_price(size_gb))


def list_volumes(settings: Settings) -> list[Volume]:
    return Api().volumes()


def delete_volume(volume_id: str, settings: Settings) -> None:
    api = Api()
    if users := [pod for pod in api.pods() if volume_id in pod.volume_ids]:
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
            for item in api.volumes()
            if item.id == volume_id
        ]

    kit.delete_and_confirm("RunPod", remaining)

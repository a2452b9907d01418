"""Volumes: storage that outlives clusters."""

from __future__ import annotations

from contextlib import AbstractContextManager

from sky_ext import errors, names
from sky_ext.config import Config
from sky_ext.config import reader as config_file
from sky_ext.provision import registry
from sky_ext.provision.offers import Feature, Volume
from sky_ext.provision.registry import Cloud
from sky_ext.state import database, locks
from sky_ext.state.records import VolumeRecord
from sky_ext.task.model import Task

_LOCK_SECONDS = 300


def create(name: str, cloud_name: str, zone: str, size_gb: int) -> VolumeRecord:
    """Safe to repeat: a second call finishes or returns the first one's volume."""
    config = config_file.load()
    cloud = _cloud(cloud_name, config)
    with _locked(name):
        account = cloud.api.get_account(cloud.settings)
        on_cloud = names.on_cloud(name, config.owner)
        record = _find(name) or VolumeRecord(name, on_cloud, cloud.name, account, zone, size_gb)
        if (record.cloud, record.zone.lower(), record.size_gb) != (
            cloud.name,
            zone.lower(),
            size_gb,
        ):
            raise _taken(record)
        if record.id:
            return record
        _listed(record, cloud)  # only the same account can find what an earlier try made
        database.save_volume(record)  # the intent, before the call that bills
        try:
            volume = cloud.optional.create_volume(
                record.name_on_cloud, size_gb, zone, cloud.settings
            )
        except errors.CloudError as error:
            if not isinstance(error, errors.CloudUnreachable):  # a clear refusal made nothing
                database.forget_volume(name)
            raise
        return _completed(record, volume)


def adopt(name: str, cloud_name: str, volume_id: str) -> VolumeRecord:
    """Give a name to a volume that was made elsewhere."""
    cloud = _cloud(cloud_name, config_file.load())
    with _locked(name):
        if (record := _find(name)) and record.id != volume_id:
            raise _taken(record)
        volumes = cloud.optional.list_volumes(cloud.settings)
        if not (volume := next((each for each in volumes if each.id == volume_id), None)):
            ids = ", ".join(f"{each.id} ({each.name})" for each in volumes) or "none"
            raise errors.UsageError(
                f"{cloud.title} has no volume {volume_id!r}.", f"It has: {ids}."
            )
        account = cloud.api.get_account(cloud.settings)
        record = VolumeRecord(name, volume.name, cloud.name, account, "", 0, adopted=True)
        return _completed(record, volume)


def delete(name: str, purge: bool = False) -> None:
    """Delete a volume and its data. With `purge`, only forget it."""
    with _locked(name):
        record = find(name)
        if using := users(name):
            hint = f"Run `sky-ext down {using[0]}` first."
            raise errors.ClusterError(f"Volume {name!r} is used by {', '.join(using)}.", hint)
        if not purge:
            cloud = _cloud(record.cloud, config_file.load())
            if volume := _listed(record, cloud):
                cloud.optional.delete_volume(volume.id, cloud.settings)
        database.forget_volume(name)


def find(name: str) -> VolumeRecord:
    if record := _find(name):
        return record
    raise errors.UsageError(
        f"There is no volume named {name!r}.",
        f"`sky-ext volumes ls` lists them, and `sky-ext volumes create {name}` makes one.",
    )


def users(name: str) -> list[str]:
    return [record.name for record in database.clusters() if name in record.volumes]


def resolve(task: Task, config: Config) -> dict[str, tuple[str, Volume]]:
    """The cloud and volume for each of the task's mount paths, as the cloud has them now."""
    resolved = {}
    for path, name in task.volumes.items():
        record = find(name)
        if not (volume := _listed(record, _cloud(record.cloud, config))):
            raise errors.ClusterError(
                f"Volume {name!r} does not exist on {record.cloud}.",
                f"Run `sky-ext volumes delete {name}`, then create it again.",
            )
        resolved[path] = (record.cloud, volume)
    return resolved


def _find(name: str) -> VolumeRecord | None:
    return next((record for record in database.volumes() if record.name == name), None)


def _listed(record: VolumeRecord, cloud: Cloud) -> Volume | None:
    """None only if the account that made the volume says that it is not there."""
    for volume in cloud.optional.list_volumes(cloud.settings):
        if volume.id == record.id or (record.id is None and volume.name == record.name_on_cloud):
            return volume
    if cloud.api.get_account(cloud.settings) != record.account:
        raise errors.AccountMismatch(
            f"The present {cloud.title} credentials cannot see the volume {record.name!r}.",
            f"Switch back, or forget it with `sky-ext volumes delete --purge {record.name}`.",
        )
    return None


def _completed(record: VolumeRecord, volume: Volume) -> VolumeRecord:
    record.id, record.zone, record.size_gb = volume.id, volume.zone, volume.size_gb
    record.hourly_cost = volume.hourly_cost
    database.save_volume(record)
    return record


def _taken(record: VolumeRecord) -> errors.UsageError:
    return errors.UsageError(
        f"A volume named {record.name!r} exists: {record.size_gb} GB in "
        f"{record.cloud}/{record.zone}.",
        "Choose another name.",
    )


def _cloud(name: str, config: Config) -> Cloud:
    cloud = registry.load(name, config)
    if reason := cloud.lacks(Feature.VOLUMES):
        raise errors.Unsupported(reason, "A bucket in file_mounts works on every cloud.")
    return cloud


def _locked(name: str) -> AbstractContextManager[None]:
    return locks.cluster(f"volume {names.check(name, 'volume')}", _LOCK_SECONDS)

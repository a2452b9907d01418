"""Creates, finds and deletes volumes: storage that outlives clusters."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace

from sky_ext import errors, names
from sky_ext.config import Config, reader
from sky_ext.offers import Feature, Volume
from sky_ext.provision import registry
from sky_ext.provision.registry import Cloud
from sky_ext.state import locks, rentals, volumes
from sky_ext.state.volumes import VolumeRecord
from sky_ext.task.task import Task

_LOCK_SECONDS = 300


def create_volume(name: str, cloud_name: str, zone: str, size_gb: int) -> VolumeRecord:
    """Create a volume. A second call finishes or returns the first one's volume."""
    config = reader.load()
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
        _listed(record, cloud)  # Only the same account can find what an earlier try made.
        volumes.save(record)  # The intent is stored before the call that bills.
        try:
            volume = cloud.optional.create_volume(
                record.name_on_cloud, size_gb, zone, cloud.settings
            )
        except errors.CloudError as error:
            if not isinstance(error, errors.CloudUnreachable):  # A clear refusal made nothing.
                volumes.forget(name)
            raise
        return _completed(record, volume)


def adopt_volume(name: str, cloud_name: str, volume_id: str) -> VolumeRecord:
    """Give a name to a volume that was made elsewhere."""
    cloud = _cloud(cloud_name, reader.load())
    with _locked(name):
        listed = cloud.optional.list_volumes(cloud.settings)
        # An id may be a path, whose last part will do if no other volume shares it.
        meant = [e for e in listed if volume_id in (e.id, e.id.rpartition("/")[2])]
        volume = meant[0] if len(meant) == 1 else None
        if (record := _find(name)) and record.id != (volume.id if volume else volume_id):
            raise _taken(record)
        if not volume:
            ids = ", ".join(f"{each.id} ({each.name})" for each in listed) or "none"
            raise errors.UsageError(
                f"{cloud.title} has no volume {volume_id!r}.", f"It has: {ids}."
            )
        account = cloud.api.get_account(cloud.settings)
        record = VolumeRecord(name, volume.name, cloud.name, account, "", 0, adopted=True)
        return _completed(record, volume)


def delete_volume(name: str, *, purge: bool = False) -> None:
    """Delete a volume and its data. With `purge`, only forget it."""
    with _locked(name):
        record = find_volume(name)
        if using := volume_users(name):
            hint = f"Run `sky-ext down {using[0]}` first."
            raise errors.ClusterError(f"Volume {name!r} is used by {', '.join(using)}.", hint)
        if not purge:
            cloud = _cloud(record.cloud, reader.load())
            if volume := _listed(record, cloud):
                cloud.optional.delete_volume(volume.id, cloud.settings)
        volumes.forget(name)


def find_volume(name: str) -> VolumeRecord:
    """Return the record of the volume with this name, or raise `UsageError`."""
    if record := _find(name):
        return record
    raise errors.UsageError(
        f"There is no volume named {name!r}.",
        f"`sky-ext volumes ls` lists them, and `sky-ext volumes create {name}` makes one.",
    )


def volume_users(name: str) -> list[str]:
    """Return the names of the clusters that mount this volume."""
    return [rental.name for rental in rentals.present() if name in rental.volumes]


def resolve(task: Task, config: Config) -> dict[str, tuple[str, Volume]]:
    """Return the cloud and volume for each of the task's mount paths, as the cloud has them now."""
    resolved = {}
    for path, name in task.volumes.items():
        record = find_volume(name)
        if not (volume := _listed(record, _cloud(record.cloud, config))):
            raise errors.ClusterError(
                f"Volume {name!r} does not exist on {record.cloud}.",
                f"Run `sky-ext volumes delete {name}`, then create it again.",
            )
        resolved[path] = (record.cloud, volume)
    return resolved


def _find(name: str) -> VolumeRecord | None:
    return next((record for record in volumes.list_volumes() if record.name == name), None)


def _listed(record: VolumeRecord, cloud: Cloud) -> Volume | None:
    """Find the volume on its cloud. Return None only if its own account does not list it."""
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
    """Store what the cloud says of the volume in its record."""
    record = replace(record, id=volume.id, zone=volume.zone, size_gb=volume.size_gb)
    record = replace(record, hourly_cost=volume.hourly_cost)
    volumes.save(record)
    return record


def _taken(record: VolumeRecord) -> errors.UsageError:
    return errors.UsageError(
        f"A volume named {record.name!r} exists: {record.size_gb} GB in "
        f"{record.cloud}/{record.zone}.",
        "Choose another name.",
    )


def _cloud(name: str, config: Config) -> Cloud:
    """Load a cloud, and raise unless it has volumes."""
    cloud = registry.load(names.cloud(name), config)
    if reason := cloud.lacks(Feature.VOLUMES):
        raise errors.Unsupported(reason, "A bucket in file_mounts works on every cloud.")
    return cloud


def _locked(name: str) -> AbstractContextManager[None]:
    return locks.exclusive(f"volume {names.check(name, 'volume')}", _LOCK_SECONDS)

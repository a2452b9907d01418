"""The verbs `volumes create`, `volumes ls` and `volumes delete`."""

from __future__ import annotations

import re
from dataclasses import asdict

import click

import sky_ext
from sky_ext.cli import terminal
from sky_ext.errors import UsageError

_HOURS_A_MONTH = 730


@click.group()
def volumes() -> None:
    """Storage that outlives clusters. A task mounts one under `volumes`.

    \b
    Example:
      sky-ext volumes create data --infra runpod/EU-RO-1 --size 100
    """


@volumes.command()
@click.argument("name")
@click.option("--infra", required=True, metavar="CLOUD/ZONE", help="Where the volume lives.")
@click.option("--size", metavar="GB", help="The size of a new volume.")
@click.option("--id", "volume_id", metavar="ID", help="Adopt this existing volume instead.")
@terminal.yes_option
def create(name: str, infra: str, size: str | None, volume_id: str | None, yes: bool) -> None:
    """Create a volume, or give a name to an existing one.

    \b
    Example:
      sky-ext volumes create data --infra runpod/EU-RO-1 --size 100
      sky-ext volumes create data --infra runpod --id k3x9q1
    """
    cloud, *place = infra.strip().split("/")
    gigabytes = re.fullmatch(r"([0-9]{1,7}) ?(G|GB|Gi|GiB)?", size or "", re.IGNORECASE)
    if volume_id and not size:
        volume = sky_ext.adopt_volume(name, cloud.lower(), volume_id)
    elif gigabytes and place and not volume_id:
        if not yes:
            terminal.confirm(f"Create {name}, which bills until it is deleted, in {infra}?")
        volume = sky_ext.create_volume(name, cloud.lower(), place[-1], int(gigabytes[1]))
    else:
        raise UsageError(
            "A new volume needs a zone and a size in GB; an existing one, only its --id.",
            "For example: --infra runpod/EU-RO-1 --size 100",
        )
    monthly = terminal.money(volume.hourly_cost * _HOURS_A_MONTH)
    where = f"{volume.cloud}/{volume.zone}"
    terminal.say(f"Volume {name} ({volume.id}): {volume.size_gb} GB in {where}, {monthly} a month.")


@volumes.command()
@terminal.output_option
def ls(output: str) -> None:
    """List the recorded volumes.

    \b
    Example:
      sky-ext volumes ls
    """
    found = [(volume, sky_ext.volume_users(volume.name)) for volume in sky_ext.list_volumes()]
    if output == "json":
        terminal.print_json([{**asdict(volume), "used_by": users} for volume, users in found])
        return
    rows = [
        (
            volume.name,
            f"{volume.cloud}/{volume.zone}",
            volume.id or "unconfirmed",
            f"{volume.size_gb} GB",
            f"{terminal.money(volume.hourly_cost * _HOURS_A_MONTH)}/month",
            ", ".join(users) or "-",
        )
        for volume, users in found
    ]
    terminal.table(("NAME", "INFRA", "ID", "SIZE", "COST", "USED BY"), rows)


@volumes.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@click.option("-p", "--purge", is_flag=True, help="Only forget it; the volume stays and bills.")
@terminal.yes_option
def delete(names: tuple[str, ...], purge: bool, yes: bool) -> None:
    """Delete volumes that no cluster uses, with their data.

    \b
    Example:
      sky-ext volumes delete data
    """
    for name in names:
        sky_ext.find_volume(name)
    if not yes:
        verb = "Forget" if purge else "Delete, with all data,"
        terminal.confirm(f"{verb} {', '.join(names)}?", default=False)
    for name in names:
        sky_ext.delete_volume(name, purge=purge)
        terminal.say(f"Volume {name} is {'forgotten, and may still bill' if purge else 'deleted'}.")

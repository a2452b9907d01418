"""`export` and `import`."""

from __future__ import annotations

import click

import sky_ext
from sky_ext.cli import arguments, terminal

_file = click.argument("file", type=click.Path(readable=False, dir_okay=False))


@click.command()
@arguments.cluster
@_file
def export(name: str, file: str) -> None:
    """Write a file with which another computer, or CI, can use a cluster.

    \b
    Example:
      sky-ext export mycluster mycluster.json
    """
    sky_ext.export_cluster(name, file)
    terminal.say(
        f"Wrote {file}, which only you can read. It holds the SSH key of {name}: whoever has the "
        "file can log in there. It holds no cloud credentials and no secrets of the task."
    )
    terminal.hints([("On the other computer:", "sky-ext import FILE")])


@click.command("import")
@_file
def import_(file: str) -> None:
    """Use a cluster that was exported on another computer.

    \b
    Example:
      sky-ext import mycluster.json
    """
    cluster = sky_ext.import_cluster(file)
    terminal.say(
        f"Imported {cluster.name}, which was {cluster.status} on {cluster.infra}. Jobs and files "
        "need nothing more; `status --refresh`, `stop` and `down` need that cloud's credentials."
    )

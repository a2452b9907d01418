"""`ssh` and `download`."""

from __future__ import annotations

import os
import signal

import click

import sky_ext
from sky_ext.cli import arguments, terminal
from sky_ext.cli.progress import Progress
from sky_ext.errors import SkyExtError


@click.command(context_settings={"allow_interspersed_args": False})
@arguments.cluster
@click.argument("ssh_arguments", metavar="[SSH OPTION]... [COMMAND]", nargs=-1)
def ssh(name: str, ssh_arguments: tuple[str, ...]) -> None:
    """Log in to a cluster's head, or to a worker as CLUSTER-worker1. The rest goes to ssh.

    \b
    Example:
      sky-ext ssh mycluster
      sky-ext ssh mycluster -L 8888:localhost:8888
    """
    with Progress(quiet_steps=True) as progress:
        command, environment = sky_ext.ssh_command(name, ssh_arguments, report=progress)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except FileNotFoundError as error:
        raise SkyExtError("There is no `ssh` on the PATH.", "Install OpenSSH's client.") from error


@click.command()
@arguments.cluster
@click.argument("remote")
@click.argument("local", default=".", type=click.Path(readable=False))
def download(name: str, remote: str, local: str) -> None:
    """Copy a file or folder from the head, or from CLUSTER-worker1, into or as LOCAL.

    A relative REMOTE starts in ~/sky_workdir. A quoted pattern's matches go into LOCAL.
    Run it again to fetch only what is new, or to resume.

    \b
    Example:
      sky-ext download mycluster checkpoints ./results
      sky-ext download mycluster 'runs/*/best.pt' ./best
    """
    with Progress() as progress:
        copy = sky_ext.download(name, remote, local, report=progress)
    terminal.result(str(copy))

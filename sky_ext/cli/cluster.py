"""The verbs for working on a cluster: its job queue, logins, downloads and sharing."""

from __future__ import annotations

import os
import shlex
import signal
import time
from dataclasses import asdict
from typing import Any, NoReturn

import click

import sky_ext
from sky_ext import parallel
from sky_ext.cli import arguments, terminal
from sky_ext.cli.progress import Progress, say_ended, say_interrupted
from sky_ext.errors import SkyExtError, UsageError
from sky_ext.task import variables

_job_ids = click.argument("job_ids", metavar="[JOB]...", nargs=-1, callback=arguments.ids_or_names)

_file = click.argument("file", type=click.Path(readable=False, dir_okay=False))
timestamps_option = click.option(
    "--timestamps", is_flag=True, help="Begin each line with the time at which it was written."
)
_STATUS_CODES = {"SUCCEEDED": 0, "FAILED": 100, "FAILED_SETUP": 100, "CANCELLED": 103}
_UNFINISHED_CODE = 101
_LONGEST_TEXT = 60


@click.command()
@arguments.clusters
@click.option("-s", "--skip-finished", is_flag=True, help="Only waiting and running jobs.")
@terminal.output_option
def queue(patterns: tuple[str, ...], skip_finished: bool, output: str) -> int:
    """List the jobs of these clusters, or of all that are up.

    \b
    Example:
      sky-ext queue mycluster
    """
    if patterns:
        names = arguments.select(patterns, False)
    else:
        names = [cluster.name for cluster in sky_ext.status() if cluster.status == "UP"]
    with Progress(quiet_steps=True) as progress:
        answers = parallel.attempt_all(lambda name: sky_ext.queue(name, report=progress), names)
    found, code = [], 0
    for name, answer in zip(names, answers, strict=True):
        if isinstance(answer, SkyExtError):
            terminal.error(answer)
            code = answer.exit_code
        elif isinstance(answer, Exception):
            raise answer
        else:
            found += [(name, job) for job in answer if not (skip_finished and job.ended)]
    if output == "json":
        terminal.print_json([{"cluster": name, **asdict(job)} for name, job in found])
    elif found:
        headers = ("CLUSTER", "ID", "NAME", "STATUS", "NODES", "GPUS", "AGE", "RAN", "COMMAND")
        first = 0 if len(names) > 1 else 1
        terminal.table(headers[first:], [(name, *_job_row(job))[first:] for name, job in found])
    elif not code:
        terminal.result("No jobs.")
    if hidden := {name: None for _, job in found for name in variables.secret_like(job.envs)}:
        terminal.say(variables.secret_advice(hidden), dim=True)
    return code


@click.command()
@arguments.cluster
@_job_ids
@click.option("--follow/--no-follow", default=True, help="Stream until the job ends (default).")
@click.option("--tail", type=click.IntRange(0), default=0, metavar="N", help="Start N lines back.")
@timestamps_option
@click.option(
    "--status",
    "only_status",
    is_flag=True,
    help="Print the status. Exits 0 if succeeded, 100 failed, 101 unfinished, 103 cancelled.",
)
def logs(name: str, job_ids: list[int | str], only_status: bool, **shown: Any) -> int:
    """Show a job's output, by id or name, or the latest job's. When following, exit with its code.

    \b
    Example:
      sky-ext logs mycluster 2 --tail 20
    """
    if len(job_ids) > 1:
        raise UsageError(
            "`logs` shows one job.", "Give one id or name; `sky-ext queue` lists them."
        )
    job_id = job_ids[0] if job_ids else None
    try:
        with Progress(quiet_steps=True) as progress:
            if only_status:
                state = sky_ext.job(name, job_id, report=progress).status
                terminal.result(state)
                return _STATUS_CODES.get(state, _UNFINISHED_CODE)
            job = sky_ext.logs(name, job_id, **shown, report=progress)
    except KeyboardInterrupt:
        return say_interrupted(name, job_id)
    if not shown["follow"]:
        return 0
    return say_ended(job) if job else 1  # Without a job, its end was never seen here.


@click.command()
@arguments.cluster
@_job_ids
@click.option("-a", "--all", "everything", is_flag=True, help="All waiting and running jobs.")
@terminal.yes_option
def cancel(name: str, job_ids: list[int | str], everything: bool, yes: bool) -> None:
    """Cancel jobs by id or name, ending their processes on every node.

    \b
    Example:
      sky-ext cancel mycluster 2
    """
    if bool(job_ids) == everything:
        raise UsageError(
            "Give either job ids, names or --all.", f"`sky-ext queue {name}` lists the jobs."
        )
    if everything and not yes:
        terminal.confirm(f"Cancel all jobs on {name}?")
    with Progress(quiet_steps=True) as progress:
        cancelled = sky_ext.cancel(name, job_ids or None, everything=everything, report=progress)
    ids = [each for each in job_ids if isinstance(each, int)]
    for job_id in dict.fromkeys([*ids, *cancelled]):
        terminal.say(f"Job {job_id} {'is cancelled' if job_id in cancelled else 'had ended'}.")
    if not (ids or cancelled):
        terminal.say("No job was waiting or running.")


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
    log_in(command, environment)


def log_in(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Put a login in the place of this process."""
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


def _job_row(job: sky_ext.Job) -> tuple[object, ...]:
    now = time.time()
    ran = terminal.duration((job.ended or now) - job.started) if job.started else "-"
    age = terminal.duration(now - job.submitted)
    envs = [f"{name}={shlex.quote(_short(value))}" for name, value in job.envs.items()]
    command = " ".join([*envs, _short("; ".join((job.command or "-").strip().splitlines()))])
    last = f"{command} ({job.reason})" if job.reason else command
    return job.id, job.name or "-", job.status, job.num_nodes, f"{job.gpus:g}", age, ran, last


def _short(text: str) -> str:
    """Shorten a text for a table. The JSON has all of it."""
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."

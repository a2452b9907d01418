"""The verb `jobs clean`, which deletes the checkpoints that jobs have left."""

from __future__ import annotations

import click

from sky_ext import jobs as api
from sky_ext.cli import terminal
from sky_ext.cli.jobs_queue import name_option, named, selection
from sky_ext.errors import UsageError


@click.command()
@selection
@name_option
@click.option("-a", "--all", "everything", is_flag=True, help="Those of all jobs that have ended.")
@terminal.yes_option
def clean(chosen: list[int | str], names: tuple[str, ...], everything: bool, yes: bool) -> None:
    """Delete the checkpoints that failed or cancelled jobs have left.

    \b
    Example:
      sky-ext jobs clean 3
    """
    if bool(chosen := [*chosen, *names]) == everything:
        raise UsageError("Give either jobs or --all.", "`sky-ext status` lists the checkpoints.")
    found = api.queue(*chosen) if chosen else [job for job in api.with_checkpoints() if job.ended]
    kept = {job.id: job.checkpoint for job in found if job.checkpoint}
    kept = {job_id: each for job_id, each in kept.items() if each.saved or each.bucket}
    if not kept:
        terminal.say("None of these has left checkpoints.")
        return
    size = terminal.size(sum(each.size for each in kept.values()))
    if not yes:
        terminal.confirm(f"Delete the checkpoints of {named(list(kept))} ({size})?", default=False)
    terminal.say(f"Deleted the checkpoints of {named(api.clean(list(kept)))}.")


VERBS = (clean,)

"""`catalog refresh`: new price snapshots from the clouds' own APIs."""

from __future__ import annotations

import click

import sky_ext
from sky_ext.cli import terminal
from sky_ext.cli.progress import Progress
from sky_ext.errors import CredentialsMissing, SkyExtError


@click.group()
def catalog() -> None:
    """Manage the price snapshots that stand in where a cloud gives no live price.

    \b
    Example:
      sky-ext catalog refresh
    """


@catalog.command()
@click.argument("clouds", nargs=-1)
def refresh(clouds: tuple[str, ...]) -> None:
    """Fetch today's prices. A cloud that fails keeps its old snapshot.

    \b
    Example:
      sky-ext catalog refresh
      sky-ext catalog refresh azure
    """
    terminal.say("Asking the clouds for their prices...")
    outcomes = sky_ext.refresh_catalog(clouds, report=Progress())
    failed = []
    for name, outcome in outcomes.items():
        if isinstance(outcome, int):
            terminal.result(f"{name}: saved {outcome} price{'s' * (outcome != 1)}.")
            continue
        terminal.say(f"{name}: not refreshed. {outcome.message} {outcome.hint}".rstrip())
        if clouds or not isinstance(outcome, CredentialsMissing):
            failed.append(name)
    if failed:
        raise SkyExtError(f"The prices of {', '.join(failed)} stay as they were.")
    if not any(isinstance(outcome, int) for outcome in outcomes.values()):
        raise SkyExtError("No prices were refreshed.", "`sky-ext check` shows what to set up.")

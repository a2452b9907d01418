"""Cluster names on the command line: completing them, and selecting several."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import click

import sky_ext
from sky_ext import names
from sky_ext.errors import StateError, UsageError


def known() -> list[str]:
    """The recorded names, or none if they cannot be read."""
    with suppress(StateError):
        return _recorded()
    return []


def _complete(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
    return [name for name in known() if name.startswith(incomplete)]


cluster = click.argument("name", metavar="CLUSTER", shell_complete=_complete)
clusters = click.argument("patterns", metavar="[CLUSTER]...", nargs=-1, shell_complete=_complete)
cluster_option = click.option(
    "-c",
    "--cluster",
    "name",
    metavar="NAME",
    shell_complete=_complete,
    help="The cluster's name. Default: the task's name, else a new one.",
)
all_option = click.option("-a", "--all", "everything", is_flag=True, help="All recorded clusters.")


def select(patterns: Sequence[str], everything: bool) -> list[str]:
    """Names as given, with wildcards and --all expanded over the recorded clusters."""
    if bool(patterns) == everything:
        recorded = ", ".join(_recorded()) or "none"
        raise UsageError("Give either cluster names or --all.", f"Recorded clusters: {recorded}.")
    chosen: list[str] = []
    for pattern in patterns or ["*"]:
        matches = [pattern]
        if names.is_wildcard(pattern):
            matches = [name for name in _recorded() if names.selects([pattern], name)]
        if not matches and not everything:
            raise UsageError(f"No cluster matches {pattern!r}.", "`sky-ext status` lists them.")
        chosen += matches
    return list(dict.fromkeys(chosen))


def _recorded() -> list[str]:
    return list(dict.fromkeys(cluster.name for cluster in sky_ext.status()))

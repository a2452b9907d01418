"""Shows jobs' values and metrics side by side, as columns of a table or as CSV."""

from __future__ import annotations

import csv
import io
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from sky_ext import jobs as api
from sky_ext.cli import terminal

MOST_METRICS = 6  # A table has this many columns of them.

_LONGEST_CELL = 40
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_FORMULA = re.compile(r"\s*[-+=@\uff0b\uff0d\uff1d\uff20]|[\t\n]")  # Full-width signs count too.
_LEADING = ("id", "name", "status")
_TRAILING = ("exit_code", "seconds", "cost", "recoveries", "code", "details", "last_error")


def names_in(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for each in mappings for name in each))


def shown(value: object, longest: int = _LONGEST_CELL) -> str:
    """Return a value as one short line, with no character that could pass for another."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return str(value).lower()
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def assignments(values: Mapping[str, str]) -> list[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in values.items()]


def verdict(jobs: Sequence[api.ManagedJob], key: str, highest: bool | None) -> str:
    """Name the best of the jobs, or say why none is. Sorting by a swept variable names none."""
    name, left = shown(key), sum(not job.ended for job in jobs)
    if not any(key in job.metrics for job in jobs):
        return "" if any(key in job.values for job in jobs) else f"No job has reported {name} yet."
    is_highest = api.is_higher_better(key) if highest is None else highest
    way, other = ("highest", "lowest") if is_highest else ("lowest", "highest")
    rest = f" {terminal.counted(left, 'job')} {'have' if left > 1 else 'has'} not ended." * bool(
        left
    )
    if not (job := api.best(jobs, key, highest=is_highest)):
        return f"No job has succeeded with a finite number for {name}, so none is named.{rest}"
    values = f" ({' '.join(assignments(job.values))})" if job.values else ""
    turn = f" --{other} turns the order round." if highest is None else ""
    return (
        f"{'Best so far' if left else 'Best'}: job {job.id}{values}, with the {way} {name} of "
        f"those that succeeded, {shown(job.metrics[key])}.{rest}{turn}"
    )


def print_csv(jobs: Sequence[api.ManagedJob]) -> None:
    """Print a row for each job. A name that two columns would have gets a prefix."""
    params, metrics = names_in(job.values for job in jobs), names_in(job.metrics for job in jobs)
    taken = {*_LEADING, *_TRAILING}
    headers = [
        *_LEADING,
        *(_unused(name, "params", taken) for name in params),
        *(_unused(name, "metrics", taken) for name in metrics),
        *_TRAILING,
    ]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(_cell, headers))
    for job in jobs:
        first, last = ([getattr(job, name) for name in names] for names in (_LEADING, _TRAILING))
        row = [*first, *map(job.values.get, params), *map(job.metrics.get, metrics), *last]
        writer.writerow(map(_cell, row))
    click.echo(text.getvalue().encode(), nl=False)


def _unused(name: str, prefix: str, taken: set[str]) -> str:
    while name in taken:
        name = f"{prefix}.{name}"
    taken.add(name)
    return name


def _cell(value: object) -> str:
    """Return a cell that no spreadsheet runs as a formula."""
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).lower()
    text = terminal.clean(str(value))
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

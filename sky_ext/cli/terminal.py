"""Writing for people: results to stdout, everything else to stderr.

Text from clouds, nodes and task files passes through here, so control characters are removed.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import click

from sky_ext.errors import Cancelled, SkyExtError, UsageError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_NARROWEST_WRAP = 24

output_option = click.option(
    "-o",
    "--output",
    type=click.Choice(["table", "json"], case_sensitive=False),
    default="table",
    help="Print a table, or JSON for scripts.",
)
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")


def clean(text: str) -> str:
    return _CONTROL.sub("", text)


def result(text: str = "", **style: Any) -> None:
    _write(text, False, style)


def say(text: str = "", **style: Any) -> None:
    _write(text, True, style)


def draw(text: str) -> None:
    """Our own control sequences, which `say` would remove."""
    _echo(text, True, {"nl": False})


def warn(text: str) -> None:
    say(f"Warning: {text}", fg="yellow")


def error(problem: SkyExtError) -> None:
    say(f"Error: {problem.message}", fg="red")
    if problem.hint:
        say(problem.hint)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], err: bool = False) -> None:
    """Aligned columns. On a terminal the last one wraps, if there is room for it."""
    cells = [[" ".join(clean(str(cell)).split()) for cell in row] for row in (headers, *rows)]
    widths = [max(len(row[column]) for row in cells) + 2 for column in range(len(headers) - 1)]
    room = (_width(err) or 0) - sum(widths)
    for number, row in enumerate(cells):
        last = textwrap.wrap(row[-1], room) if room >= _NARROWEST_WRAP else [row[-1]]
        first = "".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False))
        line = first + ("\n" + " " * len(first)).join(last)
        _echo(line.rstrip(), err, {"bold": True} if number == 0 else {})


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2))


def money(dollars: float) -> str:
    """Cents, or more digits for an amount that would show as nothing."""
    return f"${dollars:.4f}" if 0 < dollars < 0.01 else f"${dollars:,.2f}"


def duration(seconds: float) -> str:
    minutes, second = divmod(max(0, round(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    day, hour = divmod(hours, 24)
    parts = [(day, "d"), (hour, "h"), (minute, "m"), (second, "s")]
    first = next((index for index, (count, _) in enumerate(parts) if count), 3)
    return " ".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count) or "0s"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.3g} {unit}" if count < 999 else f"{count:.0f} {unit}"
        count /= 1000
    return f"{count:.1f} GB"


def hints(rows: Sequence[tuple[str, str]]) -> None:
    """Commands to type next, each after what it is for."""
    width = max(len(purpose) for purpose, _ in rows) + 2
    for purpose, command in rows:
        _echo(clean(f"  {purpose:<{width}}{command}"), True, {})


def confirm(question: str, default: bool = True) -> None:
    """Return only if the user agrees."""
    say(f"{question} {'[Y/n]' if default else '[y/N]'} ", nl=False)
    answer = ""
    with suppress(OSError):  # a terminal that has been closed
        answer = sys.stdin.buffer.readline().decode(errors="replace")
    if not sys.stdin.isatty():
        say()
    if not answer:
        raise UsageError("There is nobody to confirm this.", "Add -y to go ahead without asking.")
    if answer.strip().lower() not in (("y", "yes", "") if default else ("y", "yes")):
        raise Cancelled("Not confirmed.")


def _width(err: bool) -> int | None:
    return (
        shutil.get_terminal_size().columns if (sys.stderr if err else sys.stdout).isatty() else None
    )


def _write(text: str, err: bool, style: dict[str, Any]) -> None:
    lines = clean(text).split("\n")
    if width := _width(err):
        lines = [_wrap(line, width) for line in lines]
    _echo("\n".join(lines), err, style)


def _wrap(line: str, width: int) -> str:
    if len(line) <= width:
        return line
    indent = " " * (len(line) - len(line.lstrip(" -")))
    return textwrap.fill(
        line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _echo(text: str, err: bool, style: dict[str, Any]) -> None:
    newline = style.pop("nl", True)
    styled = click.style(text, **style) if style and not os.environ.get("NO_COLOR") else text
    click.echo(styled, err=err, nl=newline)

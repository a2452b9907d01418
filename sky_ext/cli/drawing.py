"""Lays text out for a terminal, with rich. Piped output never imports this."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table
from rich.text import Text

_GAP = 2
_NARROWEST_PROSE = 24


def console(stream: TextIO | None = None, width: int | None = None) -> Console:
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def cropped(line: str, width: int) -> str:
    return set_cell_size(line, width).rstrip()


def wrapped(line: str, width: int) -> list[str]:
    """Later lines hang under a leading dash. A word, such as a path, is never split."""
    body = line.lstrip(" -")
    lead = line[: len(line) - len(body)]
    room = max(width - len(lead), *map(cell_len, body.split()), 1)
    first, *rest = (each.plain.rstrip() for each in Text(body).wrap(console(), room))
    return [lead + first, *(" " * len(lead) + each for each in rest)]


def table(rows: Sequence[Sequence[str]], optional: Sequence[str], width: int) -> list[str]:
    """The first row is the headers. What does not fit gives way in turn.

    The last column wraps, then optional ones go, then the last moves under its row, and at last
    each row becomes a paragraph.
    """
    kept = [list(column) for column in zip(*rows, strict=True)]
    spare = [column for header in optional for column in kept if column[0] == header]
    while spare and _needed(kept) > width:
        kept.remove(spare.pop(0))
    if _needed(kept) <= width:
        return _drawn(kept, width)
    *first, last = kept
    if first and sum(_widest(each) + _GAP for each in first) - _GAP <= width:
        head, *lines = _drawn(first, width)
        below = (wrapped(f"  {cell}", width) if cell else [] for cell in last[1:])
        return [
            head,
            *(part for line, more in zip(lines, below, strict=True) for part in (line, *more)),
        ]
    pairs = (zip(rows[0], row, strict=True) for row in rows[1:])
    records = (
        [f"{key.capitalize()}: {cell}".lstrip(": ") for key, cell in row if cell] for row in pairs
    )
    return [part for record in records for line in ("", *record) for part in wrapped(line, width)]


def _widest(column: Sequence[str]) -> int:
    return max(map(cell_len, column))


def _needed(kept: Sequence[Sequence[str]]) -> int:
    words = _widest([word for cell in kept[-1] for word in cell.split()] or [""])
    last = max(words, min(_widest(kept[-1]), _NARROWEST_PROSE))
    return sum(_widest(each) + _GAP for each in kept[:-1]) + last


def _drawn(kept: Sequence[Sequence[str]], width: int) -> list[str]:
    grid = Table.grid(padding=(0, _GAP, 0, 0))
    for column in kept:
        grid.add_column(no_wrap=column is not kept[-1], overflow="fold")
    for row in zip(*kept, strict=True):
        grid.add_row(*map(Text, row))
    lines = console(width=width).render_lines(grid, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]

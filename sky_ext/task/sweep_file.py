"""Reads a sweep's trials from a table, as spreadsheets save one."""

from __future__ import annotations

import csv
import io
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sky_ext.errors import UsageError
from sky_ext.task.parsing import ProblemReport, quoted, read_text

MAX_TRIALS = 10_000
_MAX_BYTES = 20_000_000
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_LAYOUT = "The first row names the variables, as in LR,BATCH, and each later row is a trial."
_COMMA_NUMBER = re.compile(r"[-+]?[\d.]*\d,\d+([eE][-+]?\d+)?")
# Where commas part the cells, "64,128" and "0,1" are lists. Nobody writes a list like these.
_NO_LIST = re.compile(r"[-+]?(0,(?!1$)\d+|[\d.]+,0\d+|\d+,\d+[eE].*)")


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read(path: Path) -> list[dict[str, str]]:
    """Return each trial's values by variable. Raise `UsageError` for a file that is unclear.

    An empty cell is left out of its trial.
    """
    report = ProblemReport(str(path), UsageError)
    if path.suffix.lower() in _WORKBOOKS or (os.path.isfile(path) and zipfile.is_zipfile(path)):
        report.fatal(0, f"{path} is a workbook or an archive, not text.", "Save it as CSV UTF-8.")
    text, delimiter = _with_delimiter(read_text(path, report, _MAX_BYTES, utf16_too=True))
    rows = _rows(text, delimiter, report)
    if not (header := next(rows, None)):
        report.fatal(0, f"{path} is empty.", _LAYOUT)
    names, trials = _names(header, report), list[_Row]()
    for row in rows:
        if row.cells != header.cells:  # Files that were joined repeat it.
            trials.append(row)
        if len(trials) > MAX_TRIALS:
            cause = f"The file is past the limit of {MAX_TRIALS:,} trials."
            report.fatal(row.line, cause, "Split it, and launch each part.")
    if not trials:
        report.fatal(0, f"{path} has names, but no trials.", _LAYOUT)
    for row in trials:
        _check_shape(row, names, delimiter, report)
    for column, name in enumerate(names):
        _check_numbers(trials, column, name, delimiter, report)
    report.raise_problems()
    return [{n: cell for n, cell in zip(names, row.cells, strict=False) if cell} for row in trials]


def _with_delimiter(text: str) -> tuple[str, str]:
    """Return the text without Excel's `sep=;`, and what parts its cells. No name holds that."""
    if declared := re.match(r'(?i)"?sep=([^\w\n"])"?[,;\t ]*(?=\n)', text):
        return text[declared.end() :], declared[1]
    header = re.search(r"(?m)^.*\w.*", text)
    return text, next((each for each in ";,\t|" if header and each in header[0]), ",")


def _rows(text: str, delimiter: str, report: ProblemReport) -> Iterator[_Row]:
    """Yield the rows that are not empty. Spaces around a cell count only inside quotes."""
    lines = io.StringIO(text).readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    done = 0
    try:
        for cells in reader:
            if "".join(cells).strip():
                typed = "".join(lines[done : reader.line_num]).replace('""', '"')
                yield _Row(done + 1, [c if f'"{c}"' in typed else c.strip() for c in cells])
            done = reader.line_num
    except csv.Error as error:
        if "limit" in str(error):
            fix = "Close any open quote. Long text belongs in a file of the workdir."
            report.fatal(done + 1, "A cell is too long for a variable.", fix)
        fix = 'Put the whole cell in quotes, and write a quote inside it as "".'
        report.fatal(done + 1, "A quote is not closed, or text follows it in its cell.", fix)


def _names(header: _Row, report: ProblemReport) -> list[str]:
    """Return the columns' names, up to the last one that has a name."""
    names = [cell.strip() for cell in header.cells]
    while not names[-1]:
        names.pop()
    first: dict[str, int] = {}
    for column, name in enumerate(names, 1):
        if name and not (name.isascii() and name.isidentifier()):
            fix = f"{_LAYOUT} A name has letters, digits and '_', and starts with no digit."
            report.problem(header.line, f"{quoted(name)} is not a variable's name.", fix)
        elif name and first.setdefault(name, column) != column:
            cause = f"{name} is the name of columns {first[name]} and {column}."
            report.problem(header.line, cause, "Rename or remove one of them.")
    report.raise_problems()
    return names


def _check_shape(row: _Row, names: list[str], delimiter: str, report: ProblemReport) -> None:
    """Report a row whose cells may have slipped into other columns."""
    counts = f"The row has only {len(row.cells)} of the {len(names)} cells that have names."
    if len(row.cells) < len(names):
        report.problem(row.line, counts, f"Keep the {quoted(delimiter)} of an empty cell.")
        return
    for column, cell in enumerate(row.cells):
        if cell.strip() and not (column < len(names) and names[column]):
            report.fatal(
                row.line,
                f"{quoted(cell)} is in column {column + 1}, which has no name.",
                f"Name or remove that column, and remove any title above the names. Quote a value "
                f"that holds {quoted(delimiter)}, and write numbers with a decimal point.",
            )


def _check_numbers(
    trials: list[_Row], column: int, name: str, delimiter: str, report: ProblemReport
) -> None:
    """Report a column's first number with a comma, which a program would misread or refuse."""
    doubtful = _NO_LIST if delimiter == "," else _COMMA_NUMBER
    cells = [(row.line, row.cells[column]) for row in trials if row.cells[column:]]
    if any(re.fullmatch(r"\d+(,[1-9]\d*){2,}", cell) for _, cell in cells):  # It holds lists.
        return
    if found := next((each for each in cells if doubtful.fullmatch(each[1])), None):
        as_list = (
            "" if _NO_LIST.fullmatch(found[1]) else " To pass a list, part the cells with ','."
        )
        report.problem(
            found[0],
            f"{name} is {quoted(found[1])}, which may be a number with a decimal comma.",
            f"Values are passed as typed, so write numbers like 0.001 and 1000.{as_list}",
        )

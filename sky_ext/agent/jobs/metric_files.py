"""Reads the last value of each field from a JSON, JSON Lines or CSV file.

The job may be writing the file, and may have put anything there. So the work and the answer are
bounded, and what cannot be parsed is passed over.
"""

from __future__ import annotations

import codecs
import csv
import io
import itertools
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

MOST_BYTES = 16 << 20
MOST_FIELDS = 200
LONGEST_TEXT = 200
UNKNOWN = "?"  # A field has this value after a row that may have changed it and cannot be read.

_START_BYTES = 1 << 16
_DEEPEST = 8
_MOST_BAD_LINES = 100_000  # Each costs an exception, which is slow.
_OBJECT_LINE = re.compile(r"^(?=\{)", re.MULTILINE)
_NEXT_DOCUMENT = re.compile(r"[\s,]*(?=[{[])")
_NAME = re.compile(r"(?!(nan|inf|infinity|true|false|none|null|n/?a)$)[^\W\d].*", re.IGNORECASE)
_WHOLE = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})")
# With a leading zero it is an id, such as 007.
_DECIMAL = re.compile(
    r"[-+]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE
)
# Python takes quadratic time over a very long integer.
_JSON = json.JSONDecoder(
    parse_int=lambda text: int(text) if len(text) < 20 else float(text), strict=False
)


class Unreadable(Exception):
    """The file has no values for us. The argument says why, and never quotes the file."""


class Fields:
    """The last value of each field, in the order in which the fields first came."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.has_more = False  # There were more fields than are kept.
        self.is_partial = False  # The start of the file was not read.
        self._doubted: set[str] = set()

    @property
    def has_unknown(self) -> bool:
        return any(self.values.get(name) == UNKNOWN for name in self._doubted)

    def doubt(self, names: list[str]) -> None:
        """Give up the values of these fields, which may no longer be the last."""
        self.add(dict.fromkeys(names, UNKNOWN))
        self._doubted.update(self.values.keys() & names)

    def add(self, value: Any, name: str = "", depth: int = 0) -> None:
        """Add a value. An object's fields get dotted names, and a list is a history."""
        if depth > _DEEPEST or value is None:
            return
        if isinstance(value, dict):
            # Plain fields come first, so that a large table does not crowd them out.
            for key in sorted(value, key=lambda key: isinstance(value[key], (dict, list))):
                self.add(value[key], f"{name}.{key}" if name else key, depth + 1)
        elif isinstance(value, list):
            for item in value:
                self.add(item, name, depth + 1)
        elif name in self.values or (name and len(self.values) < MOST_FIELDS):
            self.values[name] = value
        elif name:
            self.has_more = True


def read(file: IO[bytes], name: str, span: tuple[int, int], most: int, is_whole: bool) -> Fields:
    """Read the values between these two offsets. Of rows, only the last `most` bytes are read."""
    (begin, end), fields = span, Fields()
    start = file.read(_START_BYTES)
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_wide else "utf-8-sig"
    opening = start.decode(encoding, "replace").lstrip()
    is_json = _is_json(name, opening)
    if is_wide or (is_json and "\n{" not in opening and not name.endswith("l")):
        begin, most = 0 if is_wide else begin, MOST_BYTES
        if end - begin > most:
            raise Unreadable(f"it is over {most >> 20} MB, which only rows in UTF-8 may be")
    fields.is_partial = end - begin > most
    begin = file.seek(max(begin, end - most))
    text = file.read(end - begin).decode(encoding, "replace")
    if fields.is_partial:
        text = text.partition("\n")[2]
    if is_json:
        _read_json(text, fields)
    else:
        header = opening.partition("\n")[0] + "\n" if begin else ""
        _read_csv(header + text.lstrip("\r\n"), fields, is_whole)
    if not fields.values:
        raise Unreadable(f"it has no {'whole JSON object' if is_json else 'CSV row'} with a value")
    return fields


def plain(value: Any) -> Any:
    """Return a value that JSON can hold, which has no NaN and no infinity."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


def _is_json(name: str, opening: str) -> bool:
    if name.lower().endswith((".csv", ".tsv")):
        return False
    return name.lower().endswith(("json", "jsonl")) or opening.startswith(("{", "["))


def _read_json(text: str, fields: Fields) -> None:
    for document in _documents(text):
        # Hugging Face's trainer_state.json has its metrics there, beside its callbacks' settings.
        if isinstance(document, dict) and isinstance(document.get("log_history"), list):
            fields.add(document["log_history"])
            fields.add({k: v for k, v in document.items() if not isinstance(v, (dict, list))})
        else:
            fields.add(document)


def _documents(text: str) -> Iterator[Any]:
    """Yield the one document, or else each whole one that starts a line or follows another."""
    with suppress(ValueError, RecursionError):
        yield _JSON.decode(text)
        return
    start = bad = 0
    for found in _OBJECT_LINE.finditer(f"{text}\n{{"):
        piece, end = text[start : found.start()], 0  # An error takes time by its text's length.
        try:
            while opening := _NEXT_DOCUMENT.match(piece, end):
                document, end = _JSON.raw_decode(piece, opening.end())
                yield document
        except (ValueError, RecursionError):
            if (bad := bad + 1) > _MOST_BAD_LINES:
                raise Unreadable("too many of its lines are not JSON") from None
        start = found.start()


def _read_csv(text: str, fields: Fields, is_whole: bool) -> None:
    """Read rows under a header. An empty cell is no value, as in Lightning's metrics.csv."""
    if not is_whole:  # The last row may be half written.
        text = text[: text.rfind("\n") + 1]
    rows = _rows(text, max(",\t;", key=text[:_START_BYTES].partition("\n")[0].count))
    names = [each.strip() for each in next(rows, [])]
    is_known = True
    for row, following in _with_next(filter(None, rows)):
        if _is_header(row, names, following):
            old, names, is_known = names, [each.strip() for each in row], True
            if len(old) == len(names) and not set(old) & set(names):  # It may be a row of texts.
                fields.doubt(old)
        elif len(row) == len(names) or (names[1:] and row[len(names) :] == [""]):
            is_known = True
            for name, cell in zip(names, row):
                if cell and not cell.isspace():
                    fields.add(cell, name)
        elif is_known and _has_number(row):
            is_cut_off = len(row) < len(names) and not (following or text.endswith("\n"))
            if not is_cut_off:  # Nothing tells which fields these numbers are of.
                is_known = False
                fields.doubt(names)
    fields.values = {name: _typed(cell) for name, cell in fields.values.items()}


def _with_next(rows: Iterator[list[str]]) -> Iterator[tuple[list[str], list[str]]]:
    these, later = itertools.tee(rows)
    return zip(these, itertools.chain(itertools.islice(later, 1, None), [[]]))


def _is_header(row: list[str], names: list[str], following: list[str]) -> bool:
    """Tell whether a row names the fields anew, as a restart or another script may do."""
    if not _NAME.fullmatch(row[-1].strip()):
        return [each.strip() for each in row] == names
    cells = [each.strip() for each in row]
    named = cells if cells[0] else cells[1:]  # The index of pandas has no name.
    if not all(map(_NAME.fullmatch, named)):
        return cells == names
    if len(row) == len(names) and set(named) & set(names):
        return True
    # A row of texts may also be a failed step's. Then the next row has texts in some columns too.
    is_numeric = all(_has_number([each]) for each in following if each.strip())
    is_new = len(row) != len(names) or is_numeric
    return is_new and len(following) == len(row) and _has_number(following)


def _has_number(row: list[str]) -> bool:
    return any(_DECIMAL.fullmatch(each.strip()[:40]) for each in row)


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    while True:
        with suppress(csv.Error):  # It goes on with the next line.
            yield from reader
            return


def _typed(cell: str) -> Any:
    if _WHOLE.fullmatch(text := cell.strip()):
        return int(text)
    is_decimal = len(text) < 40 and not text.isdigit() and _DECIMAL.fullmatch(text)
    return float(text) if is_decimal else cell

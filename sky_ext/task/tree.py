"""Input before validation: text, lists and mappings, each with the line that it came from.

Every scalar stays text until a key's form reads it. That is why `3.10`, `010` and the country
code `NO` are never turned into something else.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sky_ext.task.problems import Report, quoted

MAX_FILE_BYTES = 1_000_000
MAX_DEPTH = 30
MAX_VALUES = 20_000  # with aliases expanded, as is the next
MAX_CHARACTERS = 2_000_000


class Node(NamedTuple):
    value: str | list[Node] | dict[str, Node] | None
    line: int = 0  # in a mapping, the line of the key
    typed: str | None = None  # before variables were filled in; messages show this, not a secret
    pending: bool = False  # needs a variable that has no value yet, so it cannot be judged
    bare: bool = False  # had no quotes, or was a number or a boolean in Python

    @property
    def shown(self) -> str:
        text = self.typed or str(self.value)
        return quoted(re.sub(r"(?<=://)[^/@]*@|\?.*=.*", "...", text[:300]))  # a URL's credentials


def read_text(path: Path, report: Report) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        report.fatal(0, f"Cannot read {path}: {error.strerror}.", "Check the path.")
    except UnicodeDecodeError:
        report.fatal(0, f"{path} is not UTF-8 text.", "Save it with the encoding UTF-8.")
    if len(text.encode()) > MAX_FILE_BYTES:
        report.fatal(
            0,
            f"{path} is larger than the limit of {MAX_FILE_BYTES:,} bytes.",
            "Check the path. Long scripts and data belong in the workdir.",
        )
    if "\0" in text:
        report.fatal(0, f"{path} is not UTF-8 text.", "Save it with the encoding UTF-8.")
    return text


def from_python(data: Any, report: Report) -> Node:
    """The tree of a flag's value, or of what a caller of the Python API gives."""
    count = 0

    def convert(value: Any, depth: int) -> Node:
        nonlocal count
        count += 1
        check_size(0, report, depth=depth, values=count)
        if isinstance(value, Mapping):
            return Node({str(key): convert(item, depth + 1) for key, item in value.items()})
        if isinstance(value, set | frozenset):
            return convert(dict.fromkeys(sorted(map(str, value))), depth)
        if isinstance(value, list | tuple):
            return Node([convert(item, depth + 1) for item in value])
        if value is not None and not isinstance(value, str | int | float | os.PathLike):
            report.fatal(
                0,
                f"A task cannot hold a value of type {type(value).__name__}.",
                "Use text, numbers, booleans, paths, lists and mappings.",
            )
        return Node(None if value is None else str(value), bare=isinstance(value, int | float))

    return convert(data, 0)


def check_size(
    line: int, report: Report, *, depth: int = 0, values: int = 0, characters: int = 0
) -> None:
    for size, limit, unit in (
        (depth, MAX_DEPTH, "levels of nesting"),
        (values, MAX_VALUES, "values, with aliases expanded"),
        (characters, MAX_CHARACTERS, "characters, with aliases expanded"),
    ):
        if size > limit:
            report.fatal(
                line,
                f"The input is past the limit of {limit:,} {unit}.",
                "Simplify it. Data belongs in the workdir.",
            )

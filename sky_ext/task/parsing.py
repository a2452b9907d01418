"""Parses YAML files and Python values into a tree, and collects the problems of an input.

Every scalar stays text until a key's form reads it. That is why `3.10`, `010` and the country code
`NO` are never turned into something else. This is the one place that reads users' YAML.
"""

from __future__ import annotations

import difflib
import io
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from sky_ext.errors import TaskError, UsageError

MAX_FILE_BYTES = 1_000_000
MAX_DEPTH = 30
MAX_VALUES = 20_000  # This and the next count with aliases expanded.
MAX_CHARACTERS = 2_000_000
MAX_PROBLEMS = 50
_MAX_SHOWN = 100
_NULLS = ("", "~", "null", "Null", "NULL")
_STANDARD_TAG = "tag:yaml.org,2002:"
_TAGS = {_STANDARD_TAG + name for name in ("str", "int", "float", "bool", "map", "seq", "set")}
_NULL_TAG = _STANDARD_TAG + "null"
_QUOTE_IT = "Put the value in quotes, or write it as a block under `|`."
# Editors, chats and web pages do these things to a line, unseen.
_PASTE_ERRORS = (
    (r" *\t", "The line is indented with a tab.", "Indent with plain spaces."),
    (r" *[^\S ]", "The line is indented with a non-breaking space.", "Indent with plain spaces."),
    (r"[^:]*:[^\S \t]", "A non-breaking space follows the colon.", "Type a plain space."),
    (r"```", "The line is a Markdown fence.", "Remove the ``` lines."),
)


class Node(NamedTuple):
    """A text, list, mapping or null of the input, with the line that it came from."""

    value: str | list[Node] | dict[str, Node] | None
    line: int = 0  # In a mapping, this is the line of the key.
    typed: str | None = None  # Messages show this text, from before variables were filled in.
    pending: bool = False  # It needs a variable that has no value yet, so it cannot be judged.
    bare: bool = False  # It had no quotes, or was a number or a boolean in Python.

    @property
    def shown(self) -> str:
        """Return the value for a message, as typed and without a URL's credentials."""
        text = self.typed or str(self.value)
        return quoted(re.sub(r"(?<=://)[^/@]*@|\?.*=.*", "...", text[:300]))


class Invalid(Exception):
    """A bad value. The complaint follows the value in a sentence, and never repeats it."""

    def __init__(self, complaint: str, fix: str) -> None:
        self.complaint = complaint
        self.fix = fix


class Problem(NamedTuple):
    line: int  # It is 0 for a flag, a Python value or the file as a whole.
    cause: str
    fix: str


class ProblemReport:
    """Collects all that is wrong with an input, so that one run reports it all."""

    def __init__(self, source: str = "", error: type[UsageError] = TaskError) -> None:
        self.source = source
        self._error = error
        self._problems: dict[Problem, None] = {}
        self._notices: dict[str, int] = {}

    @property
    def notices(self) -> tuple[str, ...]:
        by_line = sorted(self._notices.items(), key=lambda notice: notice[1])
        return tuple(self._located(line, text) for text, line in by_line)

    @property
    def problem_count(self) -> int:
        return len(self._problems)

    def notice(self, line: int, text: str) -> None:
        if len(self._notices) < MAX_PROBLEMS:
            self._notices.setdefault(text, line)
        else:
            self._notices.setdefault(f"Only the first {MAX_PROBLEMS} notices are shown.", 0)

    def problem(self, line: int, cause: str, fix: str) -> None:
        self._problems[Problem(line, cause, fix)] = None
        if len(self._problems) >= MAX_PROBLEMS:
            raise self._as_error()

    def fatal(self, line: int, cause: str, fix: str) -> NoReturn:
        """Raise at once, for a problem after which nothing more can be read."""
        self._problems[Problem(line, cause, fix)] = None
        raise self._as_error() from None

    def raise_problems(self) -> None:
        if self._problems:
            raise self._as_error()

    def _as_error(self) -> UsageError:
        problems = sorted(self._problems, key=lambda problem: problem.line)
        if len(problems) == 1:
            line, cause, fix = problems[0]
            return self._error(self._located(line, cause), fix)
        count = f"{'at least ' if len(problems) >= MAX_PROBLEMS else ''}{len(problems)}"
        listed = (f"{self._located(line, cause)}\n  {fix}" for line, cause, fix in problems)
        heading = f"{self.source or 'The task'} has {count} problems."
        return self._error("\n".join((heading, *listed)))

    def _located(self, line: int, text: str) -> str:
        return f"{self.source}, line {line}: {text}" if line else text


def read_yaml(path: Path, report: ProblemReport) -> list[Node]:
    """Return a file's documents, without the empty ones that a stray `---` makes."""
    import yaml

    # Unseen spaces at the end of a line would break a script's `\` and its here-documents.
    lines = [line.rstrip(" \t") for line in read_text(path, report).split("\n")]
    text = "\n".join(lines).rstrip("\n") + "\n"
    try:
        return _TreeBuilder(text, report).documents()
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in (error.problem or ""):  # The scanner has a limit of its own.
            check_size(_error_line(error) + 1, report, depth=MAX_DEPTH + 1)
        report.fatal(*_explain_yaml_error(error, text.splitlines()))
    except yaml.reader.ReaderError as error:
        report.fatal(
            text.count("\n", 0, text.find(chr(error.character))) + 1,
            f"YAML does not allow the control character {quoted(chr(error.character))}.",
            "Delete it. It may have come with text that was copied from a terminal.",
        )
    except UnicodeDecodeError:  # It comes from the percent escapes of a tag.
        report.fatal(0, f"{path} has a value that starts with '!', a YAML tag.", _QUOTE_IT)


def from_python(data: Any, report: ProblemReport) -> Node:
    """Return the tree of a flag's value, or of what a caller of the Python API gives."""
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


def read_text(
    path: Path, report: ProblemReport, most: int = MAX_FILE_BYTES, utf16_too: bool = False
) -> str:
    """Return the text of a file of at most so many bytes, with `\\n` at the end of its lines."""
    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
    except OSError as error:
        report.fatal(0, f"Cannot read {path}: {error.strerror}.", "Check the path.")
    if len(data) > most:
        report.fatal(
            0,
            f"{path} is larger than the limit of {most:,} bytes.",
            "Check the path. Long scripts and data belong in the workdir.",
        )
    encoding = json.detect_encoding(data) if utf16_too else "utf-8-sig"
    not_text = (f"{path} is not UTF-8 text.", "Save it with the encoding UTF-8.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeDecodeError as error:
        report.fatal(len(error.object[: error.end].splitlines()) if error.start else 0, *not_text)
    if "\0" in text:
        report.fatal(0, *not_text)
    return text


def check_size(
    line: int, report: ProblemReport, *, depth: int = 0, values: int = 0, characters: int = 0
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


def quoted(text: str) -> str:
    """Quote a user's text for a message: short, on one line, with invisible characters shown."""
    return repr(text if len(text) <= _MAX_SHOWN else text[:_MAX_SHOWN] + "...")


def inside(place: str, key: str) -> str:
    """Return the dotted name of a key."""
    name = key if key.isprintable() and 0 < len(key) <= _MAX_SHOWN else quoted(key)
    return f"{place}.{name}" if place else name


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Return the known word that this one is most likely a misspelling of."""
    by_lower = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word[:_MAX_SHOWN].lower(), by_lower, n=1)
    return by_lower[near[0]] if near else None


def _error_line(error: Any) -> int:
    return error.problem_mark.line if error.problem_mark else 0


def _explain_yaml_error(error: Any, lines: list[str]) -> tuple[int, str, str]:
    """Return an error's line, cause and fix, without the line's text, which may be secret."""
    found = min(_error_line(error), len(lines) - 1)
    begun = min(error.context_mark.line, found) if error.context_mark else found
    # The parser may stumble only on the next line that has content.
    above = (n for n in reversed(range(found)) if lines[n].strip()[:1] not in ("", "#"))
    for index in (found, begun, next(above, 0)):
        for pattern, cause, fix in _PASTE_ERRORS:
            if re.match(pattern, lines[index]):
                return index + 1, cause, fix
    context, problem = error.context or "", error.problem or ""
    if "quoted scalar" in context and re.search("escape|hex", problem):
        return found + 1, "A backslash in double quotes starts no escape.", "Use single quotes."
    if "quoted scalar" in context:
        return begun + 1, "The quote that opens here is not closed properly.", "Close it."
    if "flow" in context:
        fix = "Close the bracket, and put commas between items. If it is text, put it in quotes."
        return begun + 1, f"What follows '[' or '{{' is not valid YAML: {problem}.", fix
    if "simple key" in context:
        fix = "Write `key: value`, with a space after the colon, or indent the line further."
        return begun + 1, "The line is neither a key nor part of the value above it.", fix
    if "mapping values" in problem:
        fix = "Line the key up with its neighbours, and check that the key above ends in ': '. "
        return found + 1, "A key cannot start here.", fix + "Quote a value that holds ': '."
    fix = "Check the indentation. Quote a value that starts with a sign such as * & ! % @ or `."
    return found + 1, f"This is not valid YAML: {problem}.", fix


class _TreeBuilder:
    """Builds the tree from the parser's events, so that the size limits apply while it is read."""

    def __init__(self, text: str, report: ProblemReport) -> None:
        import yaml

        # PyYAML's wheels have libyaml. The pure parser is slow, and refuses `key:<tab>`.
        self._events = yaml.parse(text, yaml.CSafeLoader)
        self._report = report
        self._anchors: dict[str, tuple[Node, int, int, int]] = {}
        self._values = self._characters = self._deepest = 0

    def documents(self) -> list[Node]:
        nodes = [
            self._node(next(self._events), 0)
            for event in self._events
            if _is(event, "DocumentStart")
        ]
        return [node for node in nodes if node.value is not None]

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if _is(event, "Alias"):
            return self._alias(str(event.anchor), line, depth)
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = depth
        self._grow(line, depth, 1, len(getattr(event, "value", "")))
        if event.tag not in (None, _NULL_TAG, *_TAGS):
            self._report.problem(line, "A value that starts with '!' is a YAML tag.", _QUOTE_IT)
        if _is(event, "Scalar"):
            bare = not event.style and not event.tag
            null = event.tag == _NULL_TAG or (bare and event.value in _NULLS)
            node = Node(None if null else event.value, line, bare=bare)
        elif _is(event, "SequenceStart"):
            node = Node([self._node(item, depth + 1) for item in iter(self._next, None)], line)
        else:
            node = Node(self._mapping(depth + 1), line)
        if event.anchor:
            size = (self._deepest - depth, self._values - values, self._characters - characters)
            self._anchors[event.anchor] = (node, *size)
        self._deepest = max(deepest, self._deepest)
        return node

    def _next(self) -> Any:
        """Return the next event of the open list or mapping, or None at its end."""
        event = next(self._events)
        return None if _is(event, "CollectionEnd") else event

    def _alias(self, anchor: str, line: int, depth: int) -> Node:
        if anchor not in self._anchors:
            self._report.fatal(
                line,
                "A value that starts with '*' is an alias, and no finished anchor has its name.",
                "Define it further up with &name. If it is text, put it in quotes.",
            )
        node, height, values, characters = self._anchors[anchor]
        self._grow(line, depth + height, values, characters)
        return node._replace(line=line)

    def _grow(self, line: int, depth: int, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        check_size(
            line, self._report, depth=depth, values=self._values, characters=self._characters
        )

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in iter(self._next, None):
            key = self._node(event, depth)
            first = next(self._events)
            node = self._node(first, depth)._replace(line=key.line)
            name = getattr(event, "value", key.value)  # A key such as NULL is a name too.
            if not isinstance(name, str):
                fix = "Fill in any {{ placeholder }}, or put it in quotes."
                self._report.problem(key.line, "A list or mapping cannot be a key.", fix)
            elif name == "<<" and not getattr(event, "style", None):
                merged.update(self._merge(node))
            else:
                if name in own:
                    twice = f"{quoted(name)} is given twice, on lines {own[name].line} and"
                    self._report.notice(key.line, f"{twice} {key.line}. The later one counts.")
                if name in ("setup", "run") and _is_folded(first):
                    text = f"The lines of {name} are joined into one. To keep them apart, write"
                    self._report.notice(key.line, f"{text} `{name}: |`.")
                own[name] = node
        return {**merged, **own}

    def _merge(self, node: Node) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        for source in reversed(node.value if isinstance(node.value, list) else [node]):
            if isinstance(source.value, dict):
                merged.update(source.value)
            else:
                fix = "Write `<<: *name`, where &name marks a mapping."
                self._report.problem(node.line, "Only mappings can be merged with '<<'.", fix)
        return merged


def _is(event: Any, kind: str) -> bool:
    """Tell whether a parser event is of this kind, such as "Scalar" for `yaml.ScalarEvent`."""
    import yaml

    return isinstance(event, getattr(yaml, f"{kind}Event"))


def _is_folded(event: Any) -> bool:
    """Tell whether YAML has joined several lines of plain text into one."""
    plain = _is(event, "Scalar") and not event.style
    return plain and event.end_mark.line > event.start_mark.line

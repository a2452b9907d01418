"""A YAML file becomes a tree. The one place that reads users' YAML.

The tree is built from the parser's events, so that the size limits apply while it is read.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from sky_ext.task.problems import Report, quoted
from sky_ext.task.tree import MAX_DEPTH, Node, check_size, read_text

_NULLS = ("", "~", "null", "Null", "NULL")
_STANDARD_TAG = "tag:yaml.org,2002:"
_TAGS = {_STANDARD_TAG + name for name in ("str", "int", "float", "bool", "map", "seq", "set")}
_NULL_TAG = _STANDARD_TAG + "null"
_QUOTE_IT = "Put the value in quotes, or write it as a block under `|`."
# What editors, chats and web pages do to a line, unseen.
_SLIPS = (
    (r" *\t", "The line is indented with a tab.", "Indent with plain spaces."),
    (r" *[^\S ]", "The line is indented with a non-breaking space.", "Indent with plain spaces."),
    (r"[^:]*:[^\S \t]", "A non-breaking space follows the colon.", "Type a plain space."),
    (r"```", "The line is a Markdown fence.", "Remove the ``` lines."),
)


def documents(path: Path, report: Report) -> list[Node]:
    """The file's documents, less the empty ones that a stray `---` makes."""
    # Unseen spaces at the end of a line would break a script's `\` and its here-documents.
    lines = [line.rstrip(" \t") for line in read_text(path, report).split("\n")]
    text = "\n".join(lines).rstrip("\n") + "\n"
    try:
        return _Builder(text, report).documents()
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in (error.problem or ""):  # the scanner looks ahead, and has its own
            check_size(_line(error) + 1, report, depth=MAX_DEPTH + 1)
        report.fatal(*_explain(error, text.splitlines()))
    except yaml.reader.ReaderError as error:
        report.fatal(
            text.count("\n", 0, text.find(chr(error.character))) + 1,
            f"YAML does not allow the control character {quoted(chr(error.character))}.",
            "Delete it. It may have come with text that was copied from a terminal.",
        )
    except UnicodeDecodeError:  # from the percent escapes of a tag
        report.fatal(0, f"{path} has a value that starts with '!', a YAML tag.", _QUOTE_IT)


def _line(error: yaml.MarkedYAMLError) -> int:
    return error.problem_mark.line if error.problem_mark else 0


def _explain(error: yaml.MarkedYAMLError, lines: list[str]) -> tuple[int, str, str]:
    """Line, cause and fix. The line's text is left out, since it may hold a secret."""
    found = min(_line(error), len(lines) - 1)
    begun = min(error.context_mark.line, found) if error.context_mark else found
    # The parser may stumble only on the next line that has content.
    above = (n for n in reversed(range(found)) if lines[n].strip()[:1] not in ("", "#"))
    for index in (found, begun, next(above, 0)):
        for pattern, cause, fix in _SLIPS:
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


class _Builder:
    def __init__(self, text: str, report: Report) -> None:
        # libyaml, which PyYAML's wheels have. The pure parser is slow, and refuses `key:<tab>`.
        self._events = yaml.parse(text, yaml.CSafeLoader)
        self._report = report
        self._anchors: dict[str, tuple[Node, int, int, int]] = {}
        self._values = self._characters = self._deepest = 0

    def documents(self) -> list[Node]:
        nodes = [self._node(next(self._events), 0) for event in self._events if _opens(event)]
        return [node for node in nodes if node.value is not None]

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), line, depth)
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = depth
        self._grow(line, depth, 1, len(getattr(event, "value", "")))
        if event.tag not in (None, _NULL_TAG, *_TAGS):
            self._report.problem(line, "A value that starts with '!' is a YAML tag.", _QUOTE_IT)
        if isinstance(event, yaml.ScalarEvent):
            bare = not event.style and not event.tag
            null = event.tag == _NULL_TAG or (bare and event.value in _NULLS)
            node = Node(None if null else event.value, line, bare=bare)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node([self._node(item, depth + 1) for item in iter(self._next, None)], line)
        else:
            node = Node(self._mapping(depth + 1), line)
        if event.anchor:
            size = (self._deepest - depth, self._values - values, self._characters - characters)
            self._anchors[event.anchor] = (node, *size)
        self._deepest = max(deepest, self._deepest)
        return node

    def _next(self) -> Any:
        """The next event of the open list or mapping; None at its end."""
        event = next(self._events)
        return None if isinstance(event, yaml.CollectionEndEvent) else event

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
            name = getattr(event, "value", key.value)  # a key such as NULL is a name too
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


def _opens(event: Any) -> bool:
    return isinstance(event, yaml.DocumentStartEvent)


def _is_folded(event: Any) -> bool:
    plain = isinstance(event, yaml.ScalarEvent) and not event.style
    return plain and event.end_mark.line > event.start_mark.line

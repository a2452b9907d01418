"""The shapes that a value can have. Each reads a tree and describes itself in JSON Schema.

Task files, flags, config.yaml and plugins' settings are all validated by these. A form that finds a
problem reports it and returns None, so that reading goes on.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from sky_ext.task.parsing import Invalid, Node, ProblemReport, inside, nearest, quoted

Schema = dict[str, Any]


class Form(abc.ABC):
    shape: type = object  # The node's value must be of this type.
    usage = ""  # This sentence says how to write a value.

    def read(self, node: Node, place: str, report: ProblemReport) -> Any:
        """Return the node's value, or None if it is null, pending or wrong."""
        if node.value is None or node.pending:
            return None
        if not isinstance(node.value, self.shape):
            found = {str: "a single value", list: "a list", dict: "a mapping"}[type(node.value)]
            if isinstance(node.value, str) and ":\xa0" in node.value:
                found = "text with a non-breaking space after its colon"
            report.problem(node.line, f"{place or 'The top level'} cannot be {found}.", self.usage)
            return None
        try:
            return self.convert(node.value, node, place, report)
        except Invalid as error:
            subject = f"{place}: {node.shown}" if isinstance(node.value, str) else place
            report.problem(node.line, f"{subject} {error.complaint}.", error.fix)
            return None

    @abc.abstractmethod
    def convert(self, value: Any, node: Node, place: str, report: ProblemReport) -> Any:
        """Convert a value of the right shape, or raise `Invalid`."""

    @abc.abstractmethod
    def schema(self) -> Schema: ...


class Text(Form):
    """Text that is kept as it is. Messages never show it, since it may be a secret."""

    shape = str
    usage = "Write text. Put it in quotes if it starts with '[', '{' or '- ', or holds ': '."

    def convert(self, value: str, node: Node, place: str, report: ProblemReport) -> str | None:
        if "\0" in value or value.encode(errors="replace").decode() != value:
            cause = f"{place} holds a NUL character, or bytes that are not UTF-8."
            report.problem(node.line, cause, "Remove them, or encode the value as base64.")
            return None
        return value

    def schema(self) -> Schema:
        return {"type": ["string", "number", "boolean"]}


class Scalar(Text):
    """Text that `parse` converts. It raises `Invalid`, or `ValueError` for the standard message."""

    def __init__(
        self, parse: Callable[[str], Any], kind: str, usage: str, schema: Schema | None = None
    ) -> None:
        self.parse = parse
        self.kind = kind
        self.usage = usage
        self._schema = schema or {"type": ["string", "number"]}

    def convert(self, value: str, node: Node, place: str, report: ProblemReport) -> Any:
        if super().convert(value, node, place, report) is None:
            return None
        try:
            return self.parse(value.strip())
        except ValueError:
            raise Invalid(f"is not {self.kind}", self.usage) from None

    def schema(self) -> Schema:
        return self._schema


class ListOf(Form):
    shape = list

    def __init__(self, item: Form, usage: str, limit: int = 200) -> None:
        self.item = item
        self.usage = usage
        self.limit = limit

    def convert(
        self, value: list[Node], node: Node, place: str, report: ProblemReport
    ) -> list[Any]:
        if len(value) > self.limit:
            raise Invalid(f"is past the limit of {self.limit} items", "Shorten the list.")
        items = [self.item.read(item, place, report) for item in value]
        return [item for item in items if item is not None]

    def schema(self) -> Schema:
        return {"type": "array", "items": _or_null(self.item.schema()), "maxItems": self.limit}


class Fields(dict[str, Any]):
    """The values of a mapping. `nodes` also has the entries that were wrong, or are pending."""

    def __init__(self, line: int = 0, place: str = "") -> None:
        self.line = line
        self.place = place
        self.nodes: dict[str, Node] = {}

    def line_of(self, key: str) -> int:
        return self.nodes[key].line if key in self.nodes else self.line


class MapOf(Form):
    """A mapping whose keys the user chooses. A null entry is kept, as None."""

    shape = dict

    def __init__(self, item: Form, usage: str) -> None:
        self.item = item
        self.usage = usage

    def convert(
        self, value: dict[str, Node], node: Node, place: str, report: ProblemReport
    ) -> Fields:
        fields = Fields(node.line, place)
        fields.nodes = value
        for key, child in value.items():
            if Text().read(Node(key, child.line), f"A key of {place}", report) is not None:
                fields[key] = self.item.read(child, inside(place, key), report)
        return fields

    def schema(self) -> Schema:
        return {"type": "object", "additionalProperties": _or_null(self.item.schema())}


class Either(Form):
    """One of several forms, told apart by shape: a single value, a list or a mapping."""

    def __init__(self, *forms: Form) -> None:
        self.forms = forms

    def convert(self, value: Any, node: Node, place: str, report: ProblemReport) -> Any:
        fitting = (form for form in self.forms if isinstance(value, form.shape))
        return next(fitting, self.forms[0]).read(node, place, report)

    def schema(self) -> Schema:
        return {"anyOf": [form.schema() for form in self.forms]}


class Settings(Form):
    """A mapping that someone else validates, handed on with its scalars as text."""

    shape = dict
    usage = "Write its settings under it, indented, as `key: value`."

    def __init__(self, keys: Mapping[str, Key] | None = None) -> None:
        self.keys = keys or {}  # Only these few are judged here.

    def convert(self, value: Any, node: Node, place: str, report: ProblemReport) -> Any:
        for key in self.keys.keys() & value:
            self.keys[key].form.read(value[key], inside(place, key), report)
        return {key: item for key, item in plain(node).items() if key not in self.keys}

    def schema(self) -> Schema:
        return {"type": "object"}


class Ignored(Form):
    """A key that has no effect here. Any value draws a notice."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def convert(self, value: Any, node: Node, place: str, report: ProblemReport) -> None:
        report.notice(node.line, f"{place} is ignored. {self.reason}")

    def schema(self) -> Schema:
        return {}


class Refused(Form):
    """A key that cannot be obeyed. Any value is a problem."""

    def __init__(self, instead: str) -> None:
        self.instead = instead

    def convert(self, value: Any, node: Node, place: str, report: ProblemReport) -> None:
        report.problem(node.line, f"{place} is not supported.", self.instead)

    def schema(self) -> Schema:
        return {"not": {}, "errorMessage": self.instead}


class Key(NamedTuple):
    form: Form
    about: str  # Editors show this description.


def ignored(reason: str) -> Key:
    return Key(Ignored(reason), f"Ignored. {reason}")


def refused(instead: str) -> Key:
    return Key(Refused(instead), f"Not supported. {instead}")


class Section(Form):
    """A mapping with known keys. A key that is null counts as absent."""

    shape = dict
    usage = "Write its keys one to a line, as `key: value` with a space after the colon."

    def __init__(
        self,
        keys: Mapping[str, Key],
        misplaced: Mapping[str, str] | None = None,
        others: Form | None = None,
        canonical: Callable[[str], str] = str,
    ) -> None:
        self.keys = keys
        self.canonical = canonical  # It turns other spellings of a key into the known one.
        self.misplaced = misplaced or {}  # It maps an unknown key to its fix.
        self.others = others

    def convert(
        self, value: dict[str, Node], node: Node, place: str, report: ProblemReport
    ) -> Fields:
        fields = Fields(node.line, place)
        for key, child in value.items():
            known = self.keys.get(self.canonical(key))
            form = known.form if known else self.others
            if form is None:
                report.problem(child.line, *self.unknown_key(key, place))
            elif child.value is not None:
                fields.nodes[key] = child
                if (item := form.read(child, inside(place, key), report)) is not None:
                    fields[key] = item
        return fields

    def unknown_key(self, key: str, place: str) -> tuple[str, str]:
        """Return the cause and the fix for a key that the section does not have."""
        return f"{quoted(key)} is not a key{f' of {place}' if place else ''}.", self._advice(key)

    def _advice(self, key: str) -> str:
        if key[:1].isspace():
            return "It is indented with non-breaking or other special spaces. Use plain ones."
        if key in self.misplaced:
            return self.misplaced[key]
        working = (name for name, known in self.keys.items() if not _set_aside(known))
        return suggest(key, self.keys, f"Check its indentation. The keys: {', '.join(working)}.")

    def schema(self) -> Schema:
        described = {
            name: {"description": key.about, **_or_null(key.form.schema())}
            for name, key in self.keys.items()
        }
        others = _or_null(self.others.schema()) if self.others else False
        return {"type": "object", "properties": described, "additionalProperties": others}


def suggest(word: str, known: Iterable[str], otherwise: str) -> str:
    """Return a sentence that names the nearest known word, or `otherwise` if none is near."""
    near = nearest(word, known)
    return f"Did you mean {near!r}?" if near else otherwise


def _set_aside(key: Key) -> bool:
    return isinstance(key.form, Ignored | Refused)


def _or_null(schema: Schema) -> Schema:
    if types := schema.get("type"):  # Editors explain a wrong type better than a failed anyOf.
        return {**schema, "type": [*([types] if isinstance(types, str) else types), "null"]}
    return schema and {"anyOf": [*schema.get("anyOf", [schema]), {"type": "null"}]}


def plain(node: Node) -> Any:
    """Return a tree as plain texts, lists and mappings, without the entries that are null."""
    if isinstance(node.value, dict):
        return {key: plain(item) for key, item in node.value.items() if item.value is not None}
    return [plain(item) for item in node.value] if isinstance(node.value, list) else node.value

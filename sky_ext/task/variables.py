"""Envs and secrets: their names, where their values come from, and `$VAR` in other keys."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from sky_ext.errors import UsageError
from sky_ext.task import sensitive, values
from sky_ext.task.forms import Either, Fields, ListOf, MapOf, Scalar, Section, refused
from sky_ext.task.parts import RegistryLogin
from sky_ext.task.problems import Report, quoted
from sky_ext.task.tree import Node, read_text

MAX_VALUE_BYTES = 130_000  # Linux starts no program with a longer variable than 128 KiB
MAX_FILLED = 4096
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_NAME_RULE = "Use letters, digits and '_', and do not start with a digit."
LOGIN = tuple(f"SKYPILOT_DOCKER_{part}" for part in ("SERVER", "USERNAME", "PASSWORD"))

ENVS = MapOf(values.TEXT, "Write one `NAME: value` to a line, indented, with no '-' or '='.")
_REFERENCE = Scalar(
    lambda text: text.removeprefix("secrets:").strip(), "a name", "Write `NAME: value` or NAME."
)
SECRETS = Either(ENVS, ListOf(_REFERENCE, ""))
_AS_FILE = Section({"mount_path": refused("Pass it with --secret, and write the file in `run`.")})
MANAGED_SECRETS = ListOf(Either(_REFERENCE, MapOf(_AS_FILE, "")), "Start each name with '- '.")


class Variables:
    """A name that is a secret anywhere is a secret, whichever flag gives its value."""

    def __init__(self, report: Report, offline: bool) -> None:
        self._report = report
        self._offline = offline
        self._values: dict[str, str | None] = {}
        self._lines: dict[str, int] = {}
        self._secret = {LOGIN[2]}

    def add(self, given: Fields | list[str | Fields] | None, line: int, secret: bool) -> None:
        """Later values win, but a null never replaces a value."""
        if isinstance(given, list):
            for item in given:
                for name in [item] if isinstance(item, str) else item:
                    self._set(name, None, line, secret)
        elif given is not None:
            for name, value in given.items():
                wrong = value is None and given.nodes[name].value is not None  # and reported
                name, line = name.removeprefix("secrets:" if secret else ""), given.line_of(name)
                self._set(name, "" if wrong else value, line, secret)

    def _set(self, name: str, value: str | None, line: int, secret: bool) -> None:
        if not re.fullmatch(_NAME, name):
            start = re.split(r"(?<=[=:])", name, maxsplit=1)[0]  # the rest may be a secret
            fix = "Write `NAME: value`." if start != name else _NAME_RULE
            self._report.problem(line, f"{quoted(start)} is not a variable's name.", fix)
            return
        if value and len(value.encode()) > MAX_VALUE_BYTES:
            cause = f"The value of {name} is past the limit of {MAX_VALUE_BYTES:,} bytes."
            self._report.problem(line, cause, "Send it as a file, with file_mounts.")
        if value is not None or name not in self._values:
            self._values[name], self._lines[name] = value, line
        if secret:
            self._secret.add(name)
        if name == "SKYPILOT_RUNPOD_DOCKER_USERNAME":
            self._report.notice(line, f"{name} is ignored. The login user cannot be chosen.")

    def known(self, secret: bool) -> dict[str, str]:
        return {
            name: value
            for name, value in self._values.items()
            if value is not None and (name in self._secret) == secret
        }

    def require_values(self) -> None:
        for name, value in self._values.items():
            if value is None:
                kind = "secret" if name in self._secret else "env"
                self._report.problem(
                    self._lines[name],
                    f"The {kind} {name} has no value.",
                    f"Pass --{kind} {name}=VALUE, or --{kind} {name} to copy it from your shell.",
                )

    def mention_exposed(self) -> None:
        if names := sensitive.names_in(self.known(secret=False)):
            self._report.notice(self._lines[names[0]], sensitive.advice(names))

    def registry_login(self) -> RegistryLogin | None:
        server, username, password = (self._values.get(name) for name in LOGIN)
        if server and username and password:
            return RegistryLogin(server.strip(), username.strip(), password)
        # A null is reported as such, and offline the rest may still come from flags.
        lacking = [name for name in LOGIN if self._values.get(name, "") == ""]
        line = max(self._lines.get(name, 0) for name in LOGIN)
        if (username or password) and lacking and not self._offline:
            fix = "Give all three in envs or secrets. Docker Hub's server is docker.io."
            self._report.problem(line, f"The registry login lacks {' and '.join(lacking)}.", fix)
        elif server and lacking and not self._offline:
            self._report.notice(line, f"{LOGIN[0]} is ignored without a user name and password.")
        return None

    def fill(self, node: Node) -> Node:
        """Replace `$VAR` and `${VAR}` in all values, once. Unknown names stay."""
        if isinstance(node.value, list):
            return Node([self.fill(item) for item in node.value], node.line)
        if isinstance(node.value, dict):
            return Node({key: self.fill(item) for key, item in node.value.items()}, node.line)
        if node.value is None or "$" not in node.value:
            return node
        parts = re.split(rf"(\${_NAME}|\$\{{{_NAME}\}})", node.value, maxsplit=MAX_FILLED)
        filled = [self._value(part, node.line) if i % 2 else part for i, part in enumerate(parts)]
        if sum(len(part or "") for part in filled) > MAX_FILLED:
            cause = f"With its variables, {node.shown} is past the limit of {MAX_FILLED:,}"
            self._report.problem(node.line, f"{cause} characters.", "Check their values.")
        elif None not in filled:
            return Node("".join(filter(None, filled)), node.line, typed=node.value)
        return node._replace(pending=True)

    def _value(self, reference: str, line: int) -> str | None:
        name = reference.strip("${}")
        if self._offline:
            return self._values.get(name) or None
        if name not in self._values:
            self._report.notice(line, f"{reference} stays as written: no env or secret has it.")
        return self._values.get(name, reference)


def from_flags(
    flag: str, pairs: Iterable[str], files: Iterable[str]
) -> tuple[dict[str, str], list[str]]:
    """The values of `--env` over those of `--env-file`, or the same for secrets; and notices."""
    found: dict[str, str] = {}
    notices: list[str] = []
    for file in files:
        report = Report(file, UsageError)
        found.update(_env_file(Path(os.path.expanduser(file)), report))
        report.raise_problems()
        notices += report.notices
    report = Report(flag, UsageError)
    for pair in pairs:
        name, equals, value = pair.partition("=")
        found.update(_assignment(name, value if equals else None, 0, report))
    report.raise_problems()
    return found, notices


def written_in(path: Path) -> dict[str, str]:
    """Return the values that an env file itself holds, in the lines that can be read."""
    import io

    from dotenv.parser import parse_stream

    with suppress(UsageError):
        lines = parse_stream(io.StringIO(read_text(path, Report(str(path)))))
        return {line.key: line.value for line in lines if line.key and line.value is not None}
    return {}


def _env_file(path: Path, report: Report) -> dict[str, str]:
    import io

    # `dotenv_values` would skip a bad line with only a log message, and expand `${VAR}`.
    from dotenv.parser import parse_stream

    found: dict[str, str] = {}
    lines: dict[str, int] = {}
    for name, value, (text, line), wrong in parse_stream(io.StringIO(read_text(path, report))):
        line += text[: len(text) - len(text.lstrip())].count("\n")
        # A lone word that the shell lacks may be the tail of a secret, so it is not shown.
        if wrong or (name is not None and value is None and name not in os.environ):
            fix = "Write NAME=value, and close any quote. A lone NAME must be set in your shell."
            report.problem(line, "The line gives no variable a value.", fix)
        elif name is not None:
            if lines.setdefault(name, line) != line:
                twice = f"{quoted(name)} is given twice, on lines {lines[name]} and {line}."
                report.notice(line, f"{twice} The later one counts.")
            found.update(_assignment(name, value, line, report))
    return found


def _assignment(name: str, value: str | None, line: int, report: Report) -> Mapping[str, str]:
    if not re.fullmatch(_NAME, name):
        what = "What comes before '='" if line else quoted(name)  # in a file, maybe a secret
        report.problem(line, f"{what} is not a variable's name.", _NAME_RULE)
    elif value is not None or name in os.environ:
        return {name: os.environ[name] if value is None else value}
    else:
        cause = f"{report.source} {name} has no value, and your shell exports no such variable."
        report.problem(line, cause, f"Export it, or pass {report.source} {name}=VALUE.")
    return {}

"""Envs and secrets: where their values come from, and how `$VAR` is filled in.

It also finds the envs that would not reach a job as their author expects, and those that look like
secrets, whose values listings mask.
"""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from sky_ext.errors import UsageError
from sky_ext.task import values
from sky_ext.task.forms import Either, Fields, ListOf, MapOf, Scalar, Section, refused
from sky_ext.task.parsing import Node, ProblemReport, quoted, read_text
from sky_ext.task.spec import RegistryLogin

MAX_VALUE_BYTES = 130_000  # Linux starts no program with a variable of over 128 KiB.
MAX_FILLED = 4096
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_NAME_RULE = "Use letters, digits and '_', and do not start with a digit."
LOGIN = tuple(f"SKYPILOT_DOCKER_{part}" for part in ("SERVER", "USERNAME", "PASSWORD"))

# sky-ext sets the following variables itself.
GPU_LIST = "CUDA_VISIBLE_DEVICES"
SET_FOR_EVERY_JOB = (
    "SKYPILOT_CLUSTER_INFO",
    "SKYPILOT_INTERNAL_JOB_ID",
    "SKYPILOT_NODE_IPS",
    "SKYPILOT_NODE_RANK",
    "SKYPILOT_NUM_GPUS_PER_NODE",
    "SKYPILOT_NUM_NODES",
    "SKYPILOT_SETUP_NODE_IPS",
    "SKYPILOT_SETUP_NODE_RANK",
    "SKYPILOT_SETUP_NUM_GPUS_PER_NODE",
    "SKYPILOT_TASK_ID",
    "SKYPILOT_USER",
)
SET_FOR_MANAGED_JOBS = (
    "SKYPILOT_JOB_RANK",
    "SKYPILOT_MANAGED_JOB_ID",
    "SKYPILOT_NUM_JOBS",
    "SKYPILOT_TASK_IDS",
)
SET_FOR_REPLICAS = ("SKYPILOT_SERVE_REPLICA_ID", "SKY_EXT_SERVE_PORT")

ENVS = MapOf(values.TEXT, "Write one `NAME: value` to a line, indented, with no '-' or '='.")
_REFERENCE = Scalar(
    lambda text: text.removeprefix("secrets:").strip(), "a name", "Write `NAME: value` or NAME."
)
SECRETS = Either(ENVS, ListOf(_REFERENCE, ""))
_AS_FILE = Section({"mount_path": refused("Pass it with --secret, and write the file in `run`.")})
MANAGED_SECRETS = ListOf(Either(_REFERENCE, MapOf(_AS_FILE, "")), "Start each name with '- '.")


class Variables:
    """A task's envs and secrets.

    A name that is a secret anywhere is one, whoever gives its value.
    """

    def __init__(self, report: ProblemReport, offline: bool) -> None:
        self._report = report
        self._offline = offline
        self._values: dict[str, str | None] = {}
        self._lines: dict[str, int] = {}
        self._secret = {LOGIN[2]}

    def add(self, given: Fields | list[str | Fields] | None, line: int, secret: bool) -> None:
        """Add variables. Later values win, but a null never replaces a value."""
        if isinstance(given, list):
            for item in given:
                for name in [item] if isinstance(item, str) else item:
                    self._set(name, None, line, secret)
        elif given is not None:
            for name, value in given.items():
                # It is reported already.
                wrong = value is None and given.nodes[name].value is not None
                name, line = name.removeprefix("secrets:" if secret else ""), given.line_of(name)
                self._set(name, "" if wrong else value, line, secret)

    def _set(self, name: str, value: str | None, line: int, secret: bool) -> None:
        if not re.fullmatch(_NAME, name):
            start = re.split(r"(?<=[=:])", name, maxsplit=1)[0]  # The rest may be a secret.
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
        """Return the secrets that have a value, or the envs that do."""
        return {
            name: value
            for name, value in self._values.items()
            if value is not None and (name in self._secret) == secret
        }

    def line_of(self, name: str) -> int:
        """Return the line that gave a variable its value. It is 0 for a flag."""
        return self._lines[name]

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
        """Add a notice if some envs look like secrets."""
        if names := secret_like(self.known(secret=False)):
            self._report.notice(self._lines[names[0]], secret_advice(names))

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


def used_in(text: str) -> tuple[str, ...]:
    """Return the names of the variables that a text refers to, as `$VAR` or `${VAR}`."""
    return tuple(dict.fromkeys(re.findall(rf"\$\{{?({_NAME})", text)))


def from_flags(
    flag: str, pairs: Iterable[str], files: Iterable[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the values of `--env` over those of `--env-file`, or of secrets, and notices."""
    found: dict[str, str] = {}
    notices: list[str] = []
    for file in files:
        report = ProblemReport(file, UsageError)
        found.update(_env_file(Path(os.path.expanduser(file)), report))
        report.raise_problems()
        notices += report.notices
    report = ProblemReport(flag, UsageError)
    for pair in pairs:
        name, equals, value = pair.partition("=")
        found.update(_assignment(name, value if equals else None, 0, report))
    report.raise_problems()
    return found, notices


def written_in(path: Path) -> dict[str, str]:
    """Return the values that an env file itself holds, in the lines that can be read."""
    from dotenv.parser import parse_stream

    with suppress(UsageError):
        lines = parse_stream(io.StringIO(read_text(path, ProblemReport(str(path)))))
        return {line.key: line.value for line in lines if line.key and line.value is not None}
    return {}


def _env_file(path: Path, report: ProblemReport) -> dict[str, str]:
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


def _assignment(
    name: str, value: str | None, line: int, report: ProblemReport
) -> Mapping[str, str]:
    if not re.fullmatch(_NAME, name):
        what = "What comes before '='" if line else quoted(name)  # A file's line may be secret.
        report.problem(line, f"{what} is not a variable's name.", _NAME_RULE)
    elif value is not None or name in os.environ:
        return {name: os.environ[name] if value is None else value}
    else:
        cause = f"{report.source} {name} has no value, and your shell exports no such variable."
        report.problem(line, cause, f"Export it, or pass {report.source} {name}=VALUE.")
    return {}


_SHELL_SYNTAX = re.compile(r"\$\{[A-Za-z_]|\$\(|\$([A-Za-z_]\w*)|(?:^|:)~(?=/|:|$)", re.ASCII)


def review_envs(variables: Variables, flags: Fields, report: ProblemReport) -> None:
    """Report the envs that every job would lose, and those that are not expanded."""
    envs, in_flags = variables.known(secret=False), flags.get("envs", {})
    for name, value in envs.items():
        line = variables.line_of(name)
        is_swept = name in in_flags and value == f"${{{name}}}"  # `--sweep` declares it so.
        if is_swept:
            continue
        if name in SET_FOR_EVERY_JOB:
            report.notice(line, " ".join(overwritten(name)))
        elif notice := _text_notice(name, envs):
            report.notice(line, notice)


def overwritten(name: str) -> tuple[str, str]:
    """Return the cause and the fix for a variable that sky-ext sets itself."""
    return (
        f"sky-ext sets {name} itself, so the value that you give it has no effect.",
        f"Use another name, or write `export {name}=...` in `run`.",
    )


def _text_notice(name: str, envs: Mapping[str, str]) -> str | None:
    """Return a notice if a value looks meant for a shell to expand. It may be a password."""
    value, scripts = envs[name], "at the top of `setup` and `run`"
    if any(_is_meant(found[1], envs) for found in _SHELL_SYNTAX.finditer(value)):
        shown = re.sub(r"(^|:)~(?=/|:|$)", r"\1$HOME", value)
        is_path = re.fullmatch(r"(?=.*/)[-\w./:${}]{1,200}", shown)
        return (
            f"The value of {name} stays text: $NAME, $(...) and ~ are not expanded in envs. To "
            f'expand them, write `export {name}="{shown if is_path else "..."}"` {scripts}.'
        )
    if name == "PATH" and not {"/bin", "/usr/bin"} & set(value.split(":")):
        return "PATH lacks /bin and /usr/bin, so the node's own PATH is put after it."
    return None


def _is_meant(reference: str | None, envs: Mapping[str, str]) -> bool:
    """Tell whether a `$` is meant as a reference. In `pa$sword` it is more likely a letter."""
    return reference is None or reference.isupper() or reference in envs


MASK = "***"

_SECRET_WORD = (
    r"(^|_)([A-Z]*(PASSWORD|PASSWD|PASSPHRASE|SECRET|APIKEY|CREDENTIAL)S?"
    r"|(API|ACCESS|PRIVATE|AUTH)_?(KEYS?|TOKEN)|CONNECTION_STRING|SERVICE_ACCOUNT_JSON|WEBHOOK)"
    r"(_|$)"
)
# These words have other meanings too, so their place in the name counts.
_AMBIGUOUS_WORD = r"_TOKEN_|TOKEN$|(^|_)KEY$|_(PASS|PWD|PAT|AUTH|AUTHORIZATION|SAS|JWT|COOKIE)$"
_HARMLESS_USE = (
    r"(^|_)(MAX|MIN|NUM|N|PER|[BE]O[ST]|PAD|UNK|SEP|CLS|MASK|STOP|START|END|SPECIAL|FIRST|LAST|NEXT"
    r"|IMAGE|VIDEO|AUDIO|PLACEHOLDER|SORT|CACHE|PUBLIC|PRIMARY|FOREIGN|PARTITION|GROUP|TEXT|LABEL"
    r"|INPUT|OUTPUT|TARGET|METRIC|DATA|DATASET|CONFIG|PROMPT|OBJECT|RANDOM|P?RNG|FORWARD|BACKWARD"
    r"|SECOND|SINGLE|MULTI|ONE|TWO|LOW|HIGH|USE)_?(TOKEN|KEY|PASS|AUTH)(_|$)"
)
# Such a name says something about a secret, and does not hold it.
_DESCRIPTION = (
    r"_(FILE|PATH|DIR|IDS?|NAME|TYPE|LIMIT|LEN|LENGTH|COUNT|SIZE|BUDGET|TTL|RATE|RATIO|PROB"
    r"|DROPOUT|MODE|DIM|INDEX)$"
)
_KEY_SHAPE = r"(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-|rpa_)[-\w]{20,}"
_IN_URL = (
    r"(://[^/:@\s]*:)(?!\d+/)\S+(?=@)",
    r"(https?://)[^/:@\s]+(?=@)",
    r"(?i)([?&;][-\w]*(?:token|password|secret|signature|sig|api_?key)=)[^&;\s]+",
)


def masked(envs: Mapping[str, str]) -> dict[str, str]:
    """Return the envs as a listing may show them. Of a URL, only the password is hidden."""
    return {name: _masked_value(name, value) for name, value in envs.items()}


def secret_like(envs: Mapping[str, str]) -> list[str]:
    """Return the names of the envs that look like secrets, whether masked already or not."""
    unmasked = {name: value.replace(MASK, "x") for name, value in envs.items()}
    return [name for name, value in unmasked.items() if _masked_value(name, value) != value]


def secret_advice(names: Iterable[str]) -> str:
    """Return the notice for envs that look like secrets."""
    first, *others = names
    subject = f"{', '.join([first, *others])} look like secrets"
    return (
        f"{subject if others else f'{first} looks like a secret'}. Listings mask such values, but "
        f"envs are stored on disk, here and on the nodes. With --secret {first} or --secret-file, "
        "they are not."
    )


def _masked_value(name: str, value: str) -> str:
    if value.lower() in ("", "0", "1", "true", "false"):
        return value
    if _is_secret_name(name) or re.fullmatch(_KEY_SHAPE, value) or "PRIVATE KEY-----" in value:
        return MASK
    for pattern in _IN_URL if "://" in value else ():
        value = re.sub(pattern, rf"\g<1>{MASK}", value)
    return value


def _is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).upper().rstrip("_0123456789")
    if re.search(_DESCRIPTION, words):
        return False
    if re.search(_SECRET_WORD, words):
        return True
    return bool(re.search(_AMBIGUOUS_WORD, words)) and not re.search(_HARMLESS_USE, words)

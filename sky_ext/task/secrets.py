"""A task's secrets: finding them again after a restart, and knowing the files that hold them.

Each file that a command was given secrets in gets a small record in the home, with nothing of its
content. Uploads and snapshots then leave it out under any name: through a link, after a move, or as
an exact copy.
"""

from __future__ import annotations

import filecmp
import functools
import hashlib
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from sky_ext import home
from sky_ext.agent.sync import blocks
from sky_ext.errors import StateError, UsageError
from sky_ext.task import variables
from sky_ext.task.parsing import Node, ProblemReport, read_yaml
from sky_ext.task.spec import NOTIFY_SECRET, RegistryLogin
from sky_ext.task.task import StoredTask, Task

# In a user's shell, these hold the keys of whole accounts.
ACCOUNT_VARIABLES = (
    *("RUNPOD_API_KEY", "VAST_API_KEY", "NEBIUS_IAM_TOKEN"),
    *("AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PASSWORD"),
)

_RECORDS = "secret-files-1"
_OUR_OWN = ("clusters", "ssh", "stations", "snapshots", "config.yaml", "state.db", "state.db-wal")
# The clouds' tools, and other usual ones, keep their logins here. Each variable can name a place
# that is used as well as the default.
_LOGINS = {
    ("HOME", "~"): ".runpod/config.toml .vast_api_key .nebius/credentials.json .nebius/config.yaml "
    ".nebius/credentials.yaml .nebius/NEBIUS_IAM_TOKEN.txt .ssh .aws .azure .kube .gnupg .netrc "
    ".docker/config.json .pypirc .cache/huggingface/token .cache/huggingface/stored_tokens",
    ("XDG_CONFIG_HOME", "~/.config"): "vastai/vast_api_key vastai/vast_tfa_key gcloud gh",
    ("AZURE_CONFIG_DIR", "~/.azure"): "msal_token_cache.json msal_token_cache.bin "
    "service_principal_entries.json service_principal_entries.bin accessTokens.json",
}
_LOGIN_VARIABLES = (
    "AZURE_CLIENT_CERTIFICATE_PATH",
    "AZURE_FEDERATED_TOKEN_FILE",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "AWS_SHARED_CREDENTIALS_FILE",
)
_SHORTEST_COPY = 8  # Shorter files are too easily the same by chance.
_SETTINGS = r"(?i)(^|\.)env(rc)?\b|secret|credential|\.(ya?ml|bak|orig|swp)$|~$"
_LARGEST_SETTINGS = 1 << 16


def of(task: Task) -> dict[str, str]:
    """Return all of a task's secrets, with its webhook's URL among them."""
    return {**task.secrets, **({NOTIFY_SECRET: task.notify} if task.notify else {})}


def put_back(stored: StoredTask, secrets: Mapping[str, str]) -> Task:
    """Return a stored task with its secrets, its registry login and its webhook."""
    own = {name: value for name, value in secrets.items() if name != NOTIFY_SECRET}
    task = stored.restored(own)
    server, user, password = ({**task.envs, **own}.get(name) for name in variables.LOGIN)
    login = None
    if server and user and password:
        login = RegistryLogin(server.strip(), user.strip(), password)
    return replace(task, secrets=own, registry_login=login, notify=secrets.get(NOTIFY_SECRET))


@functools.lru_cache(1024)
def fingerprint(salt: str, name: str, value: str) -> str:
    """Return a mark that recognises the value. It is slow to compute, which hinders guessing."""
    digest = hashlib.pbkdf2_hmac("sha256", os.fsencode(value), f"{salt}:{name}".encode(), 50_000)
    return f"1:{digest[:16].hex()}"


def in_file(path: Path) -> dict[str, str]:
    """Return the values that a task file or an env file gives, or none if it cannot be read."""
    if not path.is_file():  # A pipe, such as /dev/stdin, cannot be read twice.
        return {}
    return _in_documents(_documents(path)) if is_task_file(path) else variables.written_in(path)


def is_task_file(path: Path) -> bool:
    """Tell a task file from an env file, which may be valid YAML too, but with odd keys."""
    mappings = [each.value for each in _documents(path) if isinstance(each.value, dict)]
    return any(key.isidentifier() for mapping in mappings for key in mapping)


def _documents(path: Path) -> list[Node]:
    with suppress(UsageError):
        return read_yaml(path, ProblemReport(str(path))) if path.is_file() else []
    return []


def _in_documents(documents: list[Node]) -> dict[str, str]:
    found = {}
    for keys in (each.value for each in documents if isinstance(each.value, dict)):
        nodes = {NOTIFY_SECRET: keys.get("notify", Node(None))}
        for section in (keys.get(key, Node(None)).value for key in ("envs", "secrets")):
            nodes.update(section if isinstance(section, dict) else {})
        found.update(
            {key: node.value for key, node in nodes.items() if isinstance(node.value, str)}
        )
    return found


@dataclass(frozen=True)
class _Record:
    path: str
    stamp: list[int]  # This is its inode, size and time, which a move keeps.
    names: list[str]  # If there are any, it is secret only while it gives one of them a value.
    is_guess: bool = False  # Its values only look like secrets.


def remember_files(
    files: Iterable[str | os.PathLike[str]], names: Iterable[str] = (), is_guess: bool = False
) -> None:
    """Record that these files hold secrets: always, or for as long as they set one of `names`."""
    wanted = set(names)
    for path in (os.path.realpath(os.path.expanduser(file)) for file in files):
        if os.path.isfile(path):  # A pipe leaves nothing to send.
            place = home.path() / _RECORDS / f"{blocks.key(path)}.json"
            old = _read_record(place) if place.exists() else None
            always = not wanted or (old and not old.names)
            every = [] if always else sorted({*wanted, *(old.names if old else ())})
            record = _Record(
                path, _stamp(os.stat(path)), every, is_guess and (not old or old.is_guess)
            )
            if record != old:
                home.folder(_RECORDS)
                home.write(place, json.dumps(asdict(record)))


def remember_files_of(task: Task) -> None:
    """Record the env files and the task file that hold a task's secrets, and a service's key."""
    if task.service and task.service.routing.tls:
        remember_files(task.service.routing.tls[1:])
    alike = variables.secret_like(task.envs)
    if task.sources and (task.secrets or task.notify or alike):
        for path in task.sources:
            # A task file's envs are public by its author's choice; an env file's need not be.
            own = {*of(task), *(() if is_task_file(path) else alike)}
            if names := [name for name, text in in_file(path).items() if text and name in own]:
                remember_files([path], names, is_guess=of(task).keys().isdisjoint(names))
    _remember_neighbours(task)


def _remember_neighbours(task: Task) -> None:
    """Find the secrets' values in settings files that no command was given, such as a `.env`."""
    values = {name: text for name, text in task.secrets.items() if len(text) >= _SHORTEST_COPY}
    sent = [each for each in (task.workdir, *task.file_mounts.values()) if isinstance(each, Path)]
    files = (
        [path for each in sent for depth in ("*", "*/*") for path in each.glob(depth)]
        if values
        else []
    )
    for path in (each for each in files if re.search(_SETTINGS, each.name)):
        with suppress(OSError):
            if path.is_file() and path.stat().st_size < _LARGEST_SETTINGS:
                text = path.read_text("utf-8", "replace")
                found = [name for name in values if values[name] in text]
                if found and _sets_any(str(path), found):
                    remember_files([path], found)


class SecretFiles:
    """The files and folders with secrets, as they are now."""

    def __init__(self) -> None:
        self._inodes: dict[tuple[int, int], _Record] = {}
        self._stamps: dict[tuple[int, ...], _Record] = {}
        self._by_size: dict[int, list[_Record]] = {}
        records = [_read_record(place) for place in sorted((home.path() / _RECORDS).glob("*.json"))]
        self._stamps.update((tuple(each.stamp), each) for each in records)
        self.paths = [each.path for each in records]
        self.certain = [each.path for each in records if not each.is_guess]
        for record in (*records, *(_Record(str(path), [], []) for path in _usual_places())):
            with suppress(OSError):
                status = os.stat(record.path)
                self._inodes[status.st_dev, status.st_ino] = record
                if stat.S_ISREG(status.st_mode) and status.st_size >= _SHORTEST_COPY:
                    self._by_size.setdefault(status.st_size, []).append(record)

    def includes(self, path: str, status: os.stat_result) -> bool:
        """Tell whether this is one of them. A link is not, since only its target's name is sent."""
        inode = status.st_ino
        record = (
            self._inodes.get((status.st_dev, inode))
            or self._stamps.get((inode, status.st_size, status.st_mtime_ns))
            or (status.st_size in self._by_size and self._original(path, status))
        )
        if not record:
            return False
        return not record.names or record.stamp == _stamp(status) or _sets_any(path, record.names)

    def values(self, path: Path) -> list[str]:
        """Return the secrets in one of these files that are too long to occur by chance."""
        status = path.stat()
        record = self._inodes.get((status.st_dev, status.st_ino))
        names = record.names if record else []
        found = (text for name, text in in_file(path).items() if name in (names or [name]))
        return [text for text in found if len(text) >= _SHORTEST_COPY]

    def _original(self, path: str, status: os.stat_result) -> _Record | None:
        for record in self._by_size[status.st_size] if stat.S_ISREG(status.st_mode) else ():
            with suppress(OSError):
                if filecmp.cmp(record.path, path, shallow=False):
                    return record
        return None


def _usual_places() -> Iterator[Path]:
    yield home.path()
    yield from (home.path() / name for name in _OUR_OWN)
    for (variable, default), names in _LOGINS.items():
        for folder in {os.environ.get(variable) or default, default}:
            yield from (Path(os.path.expanduser(folder), name) for name in names.split())
    yield from (Path(os.environ[name]) for name in _LOGIN_VARIABLES if os.environ.get(name))


def _sets_any(path: str, names: list[str]) -> bool:
    """Tell whether a file gives one of these names a value.

    The file is not parsed, since one with a syntax error still holds its secrets.
    """
    keys = "|".join([*names, "notify"] if NOTIFY_SECRET in names else names)
    empty = r"""null\b|~\s|""|''|["']?\$\{?\1\b|[#,}]"""
    text = Path(path).read_text("utf-8", "replace") if os.path.isfile(path) else ""
    return bool(re.search(rf"""\b({keys})["']?[ \t]*[=:][ \t]*(?!{empty})\S""", text))


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def _read_record(place: Path) -> _Record:
    try:
        return _Record(**json.loads(place.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise StateError(
            f"Cannot read {place}, which names a file with secrets that must not be sent.",
            "Delete it, and pass your files to --secret-file again.",
        ) from error

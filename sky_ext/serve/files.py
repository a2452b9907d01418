"""Keeps a service's own files: its tokens, the gateway's key for its replicas, and its log."""

from __future__ import annotations

import json
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sky_ext import codec, home
from sky_ext.agent.serve import caddy
from sky_ext.agent.serve.caddy import TOKEN
from sky_ext.agent.serve.service_proxy import read_file
from sky_ext.errors import StateError
from sky_ext.remote import ssh_files
from sky_ext.state.services import ServiceRecord

DEFAULT_TOKEN = "default"
_TOKEN = "token"  # A named one has a dash and its name after this.


@dataclass(frozen=True)
class LogEntry:
    """One thing that the controller did for a service."""

    at: float | None  # None means that an earlier release wrote it, with the time in the text.
    text: str


def make(service: ServiceRecord) -> None:
    """Make a new service's key and its default token."""
    ssh_files.public_key(_folder_name(service))
    make_token(service, DEFAULT_TOKEN)


def remove(service: ServiceRecord) -> None:
    ssh_files.remove_keys(_folder_name(service))


def tokens(service: ServiceRecord) -> dict[str, str]:
    """Return the tokens by their names."""
    found = {}
    for path in sorted(_path(service, _TOKEN).parent.glob(f"{_TOKEN}*")):
        with suppress(FileNotFoundError):  # It has just been revoked.
            if re.fullmatch(TOKEN, text := path.read_text(encoding="ascii", errors="replace")):
                found[path.name.partition("-")[2] or DEFAULT_TOKEN] = text
    return found


def make_token(service: ServiceRecord, name: str) -> None:
    home.write(_token_path(service, name), f"sx-{os.urandom(24).hex()}")


def remove_token(service: ServiceRecord, name: str) -> None:
    _token_path(service, name).unlink(missing_ok=True)


def public_key(service: ServiceRecord) -> str:
    return _read(service, "key.pub")


def private_key(service: ServiceRecord) -> str:
    return _read(service, "key")


def save_tls(service: ServiceRecord, certificate: str, key: str) -> None:
    home.write(_path(service, "tls"), json.dumps({"certificate": certificate, "key": key}))


def tls(service: ServiceRecord) -> dict[str, str]:
    return dict(json.loads(_read(service, "tls")))


def log_path(service: ServiceRecord) -> Path:
    return _path(service, "log")


def say(service: ServiceRecord, text: str) -> None:
    """Add an entry to the service's log, which has a JSON object on each line."""
    entry = json.dumps(codec.encode(LogEntry(time.time(), " ".join(text.split()))))
    with suppress(OSError), log_path(service).open("a", encoding="ascii") as log:
        log.write(f"{entry}\n")
    caddy.trim_log(str(log_path(service)))


def read_log(service: ServiceRecord, position: int, tail: int) -> tuple[list[LogEntry], int]:
    """Return the entries from a position on, or the last `tail` ones, and the position after."""
    text, position = read_file(str(log_path(service)), position, tail)
    entries = []
    for line in text.splitlines():
        try:
            entries.append(codec.decode(LogEntry, json.loads(line)))
        except ValueError:
            entries.append(LogEntry(None, line))
    return entries, position


def _folder_name(service: ServiceRecord) -> str:
    return f"service-{service.id}"


def _path(service: ServiceRecord, name: str) -> Path:
    return ssh_files.key_folder(_folder_name(service)) / name


def _token_path(service: ServiceRecord, name: str) -> Path:
    return _path(service, _TOKEN if name == DEFAULT_TOKEN else f"{_TOKEN}-{name}")


def _read(service: ServiceRecord, name: str) -> str:
    try:
        return _path(service, name).read_text(encoding="utf-8")
    except OSError as error:
        hint = f"Restore it, or run `sky-ext serve down {service.name}` and start again."
        raise StateError(f"Cannot read {error.filename}: {error.strerror}.", hint) from error

"""A task's secrets as one mapping, and finding and recognising them again after a restart."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sky_ext.errors import UsageError
from sky_ext.task import variables
from sky_ext.task.model import RegistryLogin, Task
from sky_ext.task.parts import NOTIFY_SECRET
from sky_ext.task.problems import Report
from sky_ext.task.stored import StoredTask
from sky_ext.task.tree import Node

# In a user's shell, these hold the keys of whole accounts.
ACCOUNT_VARIABLES = (
    *("RUNPOD_API_KEY", "VAST_API_KEY", "NEBIUS_IAM_TOKEN"),
    *("AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PASSWORD"),
)


def of(task: Task) -> dict[str, str]:
    return {**task.secrets, **({NOTIFY_SECRET: task.notify} if task.notify else {})}


def put_back(stored: StoredTask, secrets: Mapping[str, str]) -> Task:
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
    """The values that a task file or an env file gives. Nothing, if it cannot be read."""
    if not path.is_file():  # a pipe, such as /dev/stdin, cannot be read twice
        return {}
    return _in_documents(_documents(path)) if is_task_file(path) else variables.written_in(path)


def is_task_file(path: Path) -> bool:
    """An env file can be valid YAML too, but its keys are then no plain words."""
    mappings = [each.value for each in _documents(path) if isinstance(each.value, dict)]
    return any(key.isidentifier() for mapping in mappings for key in mapping)


def _documents(path: Path) -> list[Node]:
    from sky_ext.task import yaml_file  # a plain command has no use for YAML

    with suppress(UsageError):
        return yaml_file.documents(path, Report(str(path))) if path.is_file() else []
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

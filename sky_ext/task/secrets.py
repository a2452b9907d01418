"""A task's secrets as one mapping, and finding them again in the files that they came from."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sky_ext.errors import UsageError
from sky_ext.task import variables, yaml_file
from sky_ext.task.model import RegistryLogin, Task
from sky_ext.task.parts import NOTIFY_SECRET
from sky_ext.task.problems import Report
from sky_ext.task.stored import StoredTask
from sky_ext.task.tree import Node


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


def in_file(path: Path) -> dict[str, str]:
    """The values that a task file or an env file gives. Nothing, if it cannot be read."""
    if path.is_file():  # a pipe, such as /dev/stdin, cannot be read twice
        with suppress(UsageError):
            if found := _in_documents(yaml_file.documents(path, Report(str(path)))):
                return found
        with suppress(UsageError):
            return variables.from_flags("", (), [str(path)])[0]
    return {}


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

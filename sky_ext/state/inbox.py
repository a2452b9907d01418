"""A named pipe by which commands give the controller what must never be on a disk."""

from __future__ import annotations

import json
import os
import select
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sky_ext import home, waiting

Secrets = Mapping[str, Mapping[str, str]]  # by the handle of the task that they belong to

DESCRIPTOR = 4  # in the controller
_SEND_SECONDS = 30

received: dict[str, Mapping[str, str]] = {}
# The values that later commands' variables have replaced. One of them may be an awaited secret.
replaced: dict[str, tuple[str, ...]] = {}
_MOST_REPLACED = 16


def make() -> Path:
    remove()
    os.mkfifo(_path(), 0o600)
    return _path()


def remove() -> None:
    _path().unlink(missing_ok=True)


def send(secrets: Secrets) -> None:
    """With this command's variables, since the controller's own may lack a cloud's key."""
    message = {"format": 1, "secrets": secrets, "environment": dict(os.environ)}
    data = f"\n{json.dumps(message)}\n".encode()  # the first line ends a message that was cut
    with open(os.open(_path(), os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
        for _ in waiting.poll(_SEND_SECONDS, 0, 0):
            select.select([], [pipe], [], 1)
            if not (data := data[pipe.write(data) or 0 :]):
                break


def receive() -> None:
    """The controller's side. Never returns."""
    with open(DESCRIPTOR, "rb") as pipe:
        for line in pipe:
            with suppress(ValueError):
                message = json.loads(line)
                _keep_replaced(message["environment"])
                os.environ.update(message["environment"], SKY_EXT_HOME=str(home.path()))
                received.update(message["secrets"])


def _keep_replaced(environment: Mapping[str, str]) -> None:
    for name, value in environment.items():
        if (old := os.environ.get(name, value)) != value:
            replaced[name] = tuple(dict.fromkeys([old, *replaced.get(name, ())]))[:_MOST_REPLACED]


def _path() -> Path:
    return home.path() / "locks" / "controller.inbox"

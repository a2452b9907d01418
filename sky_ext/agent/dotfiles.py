"""Adds our lines to files that are the user's, and keeps every other byte of them."""

from __future__ import annotations

import os
from collections.abc import Collection

from . import node

BASHRC = f"{node.HOME}/.bashrc"
SSH_CONFIG = f"{node.HOME}/.ssh/config"
AUTHORIZED_KEYS = f"{node.HOME}/.ssh/authorized_keys"
EDITED = (BASHRC, SSH_CONFIG, AUTHORIZED_KEYS)  # a recent change to one may be only ours


def lines(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            text = os.fsdecode(file.read())
    except FileNotFoundError:
        return []
    return text.rstrip("\n").split("\n") if text else []


def write(path: str, content: list[str]) -> None:
    """In one step, since a shell may be reading it. A link into a dotfiles folder stays a link."""
    path = os.path.realpath(path) if os.path.exists(path) else path
    mode = os.stat(path).st_mode & 0o777 if os.path.exists(path) else 0o644
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    node.write(path, "\n".join([*content, ""]), mode)


def put_first(path: str, line: str, outdated: Collection[str] = ()) -> None:
    if (now := lines(path))[:1] != [line]:
        write(path, [line, *(each for each in now if each != line and each not in outdated)])

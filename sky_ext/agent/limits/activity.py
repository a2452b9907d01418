"""Whether anybody is using this node."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress

from .. import node, processes

_STAMP = "active"
_held: list[int] = []


def hold() -> None:
    """Count as busy until `release`, or until this process ends."""
    touch()
    _held.append(node.lock("busy", fcntl.LOCK_SH))


def release() -> None:
    while _held:
        os.close(_held.pop())


def touch() -> None:
    """Restart the idle timer, for work so short that the guard could miss it."""
    node.stamp(_STAMP)


def idle_seconds(logins: bool) -> float:
    in_use = node.is_held("busy") or processes.any_job_lives() or (logins and _has_login())
    if in_use or (idle := node.age(_STAMP)) == float("inf"):
        touch()
        return 0.0
    return idle


def _has_login() -> bool:
    """Tell whether sshd runs a shell, a command or a file copy that is not one of our agents."""
    if node.settings().get("local"):
        return node.is_held("shell")  # This machine's own logins are not the node's.
    table = processes.table()
    servers = {pid for pid, (_, name) in table.items() if name.startswith("sshd") and pid != 1}
    for pid, (parent, _) in table.items():
        if parent in servers:
            with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
                command = file.read()
                if b"sftp" in command or (pid not in servers and _is_users(command)):
                    return True
    return False


def _is_users(command: bytes) -> bool:
    # sshd runs the message of the day for every connection, ours too.
    return bool(command) and b".sky_ext/" not in command and b"update-motd.d" not in command

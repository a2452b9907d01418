"""Copies in memory of what the agent cannot do without, for when a job empties the disk."""

from __future__ import annotations

import os
import shlex
from contextlib import suppress

from . import node

RESTORE = f"{node.MEMORY}/restore"  # POSIX sh; the boot script, the timer and the launcher run it
_NEEDED = ("claimed", "node.json", "memory/ready", "agent/main.py")
IS_WHOLE = " && ".join(f"[ -e {shlex.quote(f'{node.LASTING}/{name}')} ]" for name in _NEEDED)


def make() -> None:
    """When the node is claimed, and at each boot after that."""
    if node.settings().get("local") or node.settings().get("own"):
        return
    code = os.path.dirname(os.path.realpath(__file__))
    version = os.path.basename(os.path.dirname(code))
    with suppress(OSError):
        if not os.path.isdir(folder := f"{node.SPARE}/{version}/agent"):
            os.makedirs(folder)
            for name in filter(lambda name: name.endswith(".py"), os.listdir(code)):
                _copy(f"{code}/{name}", f"{folder}/{name}")
        for name, target in {"agent": f"{version}/agent", "memory": node.MEMORY}.items():
            node.remove(f"{node.SPARE}/{name}")
            os.symlink(target, f"{node.SPARE}/{name}")
        links = [node.LASTING, node.WORKDIR, f"{node.HOME}/.cache"]
        lasting, *others = map(os.path.realpath, links)
        script = [
            f"{IS_WHOLE} && exit",
            shlex.join(["mkdir", "-p", lasting, *others]),
            shlex.join(["cp", "-an", f"{node.SPARE}/.", lasting]),
            f"[ -e {shlex.quote(node.LASTING)} ] || {shlex.join(['ln', '-s', lasting, links[0]])}",
        ]
        node.write(RESTORE, "\n".join([*script, ""]))
    add(*(f"{node.LASTING}/{name}" for name in ("claimed", "node.json", "host_key", "limits.json")))


def add(*paths: str) -> None:
    """From now on `node` keeps the copy up to date, and reads it if the file is gone."""
    for path in paths if os.path.isdir(node.SPARE) else ():
        with suppress(OSError):
            os.makedirs(os.path.dirname(node.spare_of(path)), exist_ok=True)
            _copy(path, node.spare_of(path))


def drop(*paths: str) -> None:
    if os.path.exists(RESTORE) and not os.path.exists(f"{node.LASTING}/claimed"):
        os.system(f"sh {shlex.quote(RESTORE)}")
    for path in paths:
        node.remove(node.spare_of(path))


def _copy(source: str, target: str) -> None:
    with open(source, "rb") as file:
        node.write(target, file.read().decode(errors="surrogateescape"))

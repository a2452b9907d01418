"""Programs that task files assume. A missing one is installed when it is first called."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import sys
from typing import NoReturn

from . import node
from .wire import Refusal

SHIMS = f"{node.LASTING}/bin"
_UV = f"{node.HOME}/.cache/sky-ext/uv"
_INSTALL_SECONDS = 600
# Each gets the package's name as $0.
_MANAGERS = {
    "apt-get": "apt-get update -qq; DEBIAN_FRONTEND=noninteractive apt-get install -qqy "
    '-o DPkg::Lock::Timeout=300 --no-install-recommends "$0" ca-certificates',
    "dnf": 'dnf install -qy "$0"',
    "apk": 'apk add -q "$0"',
}
_PACKAGES = {
    "fusermount3": dict.fromkeys(_MANAGERS, "fuse3"),
    "ssh": {"apt-get": "openssh-client", "dnf": "openssh-clients", "apk": "openssh-client"},
    "pip3": {"apt-get": "python3-pip", "dnf": "python3-pip", "apk": "py3-pip"},
}


def write_shims(own: bool) -> None:
    """Nothing is installed on the user's own machines; uv goes into the node's home."""
    os.makedirs(SHIMS, exist_ok=True)
    agent = shlex.join([f"{node.MEMORY}/python", "-IS", f"{node.LASTING}/agent/main.py"])
    home = f"HOME={shlex.quote(node.HOME)}"  # a job may have changed it
    for name in ("uv", "uvx") if own else ("uv", "uvx", "git", "sudo"):
        script = f'#!/bin/sh\nexec env "CALLER_HOME=$HOME" {home} {agent} tool {name} "$@"\n'
        node.write(f"{SHIMS}/{name}", script, 0o755)


def on_path(env: dict[str, str]) -> dict[str, str]:
    """The shims come last, so that a real program always wins."""
    return {**env, "PATH": f"{env.get('PATH', os.defpath)}:{SHIMS}"}


def find(name: str) -> str | None:
    for folder in os.get_exec_path():
        if folder != SHIMS and os.access(f"{folder}/{name}", os.X_OK):
            return f"{folder}/{name}"
    return None


def ensure(name: str) -> str:
    """The path of a program, which the system's package manager installs if need be."""
    if found := find(name):
        return found
    with node.locked("install"):
        if not find(name):
            _install(name)
    if not (found := find(name)):
        raise Refusal(f"{name} was installed, but is not on the PATH.", "Mend the image's PATH.")
    return found


def run(name: str, *arguments: str) -> NoReturn:
    """What a shim does."""
    os.environ["HOME"] = os.environ.pop("CALLER_HOME")
    try:
        if name == "sudo" and os.getuid() == 0 and (plain := _without_sudo(list(arguments))):
            command = plain
        else:
            command = [_uv(name) if name in ("uv", "uvx") else ensure(name), *arguments]
    except Refusal as refusal:
        sys.exit("sky-ext: " + " ".join(refusal.args))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp(command[0], command)


def _without_sudo(arguments: list[str]) -> list[str] | None:
    """Root needs no sudo. Anything beyond the everyday flags gets the real one."""
    while arguments[:1] and arguments[0] in ("-E", "-H", "-n", "--preserve-env"):
        del arguments[0]
    return ["env", *arguments] if arguments and not arguments[0].startswith("-") else None


def _uv(name: str) -> str:
    path = f"{_UV}/bin/{name}"
    if not os.path.exists(path):
        pip = ensure("pip3")
        with node.locked("install"):
            if not os.path.exists(path):
                _call("uv", [pip, "install", "-q", "--upgrade", "--target", _UV, "uv"])
    return path


def _install(name: str) -> None:
    manager = next(filter(find, _MANAGERS), None)
    if node.settings().get("own") or not manager:
        where = "has no apt, dnf or apk" if not manager else "is your own machine"
        raise Refusal(f"{name} is missing, and this node {where}.", f"Add {name} to it.")
    sudo = find("sudo") if os.getuid() else None
    package = _PACKAGES.get(name, {}).get(manager, name)
    _call(name, [*([sudo, "-n"] if sudo else []), "sh", "-c", _MANAGERS[manager], package])


def _call(name: str, command: list[str]) -> None:
    print(f"sky-ext: installing {name}", file=sys.stderr, flush=True)
    hint = f"Check the node's network, or use an image that has {name}."
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_INSTALL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Refusal(f"Installing {name} took over {_INSTALL_SECONDS} s.", hint) from None
    if done.returncode:
        last = done.stdout.decode(errors="replace").strip().rpartition("\n")[2]
        raise Refusal(f"Installing {name} failed: {last}", hint)

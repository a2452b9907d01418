"""The environment that users' scripts run in, and short commands for the launcher."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
from contextlib import suppress
from typing import Any

from . import node, tools
from .wire import Refusal

_BASHRC_SECONDS = 30
_OUTPUT_KEPT = 1 << 16
# `conda activate` and its like are shell functions, so those are carried over as well.
_CAPTURE = """
for f in $(compgen -A function); do
  case $f in *conda*|*mamba*|nvm*|module|_module_raw) export -f "$f";; esac
done
env -0 >"$0"
"""


def environment() -> dict[str, str]:
    """What an interactive login has, since setups add to ~/.bashrc and expect `run` to see it."""
    found = dict(os.environ)
    if os.path.exists(f"{node.HOME}/.bashrc"):
        found = _after_bashrc() or found
    for name in ("SSH_CLIENT", "SSH_CONNECTION", "PS1", "PWD", "OLDPWD"):
        found.pop(name, None)
    return {"PYTHONUNBUFFERED": "1", **found}


def _after_bashrc() -> dict[str, str]:
    path = f"{node.MEMORY}/environment-{os.getpid()}"
    node.write(path, "")
    nothing = subprocess.DEVNULL
    with suppress(subprocess.TimeoutExpired):
        subprocess.run(
            ["bash", "-ic", _CAPTURE, path],
            stdin=nothing,
            stdout=nothing,
            stderr=nothing,
            start_new_session=True,
            timeout=_BASHRC_SECONDS,
        )
    with open(path, "rb") as file:
        pairs = [os.fsdecode(pair).partition("=") for pair in file.read().split(b"\0") if pair]
    node.remove(path)
    return {name: value for name, _, value in pairs}


def run(script: str, env: dict[str, str], timeout: float) -> dict[str, Any]:
    """Run POSIX sh in the workdir. The exit code is None if the time ran out."""
    os.makedirs(node.WORKDIR, exist_ok=True)
    # A file and not a pipe, which a daemon that the script starts would hold open.
    path = f"{node.MEMORY}/output-{os.getpid()}"
    with open(path, "w+b") as output:
        node.remove(path)
        process = subprocess.Popen(
            ["sh", "-c", script],
            cwd=node.WORKDIR,
            env=tools.on_path({**os.environ, **env}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        code: int | None = None
        try:
            code = process.wait(timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
        output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_KEPT))
        return {"code": code, "output": output.read().decode(errors="replace")}


def make_folder(path: str) -> None:
    """Like `mkdir -p`, through sudo where the login user may not write."""
    with suppress(PermissionError):
        os.makedirs(path, exist_ok=True)
        if os.access(path, os.W_OK):
            return
    if os.path.isdir(path) and os.listdir(path):
        raise Refusal(f"{path} belongs to another user.", "Choose a new folder, or one under ~.")
    script = 'sudo -n mkdir -p "$FOLDER" && sudo -n chown "$(id -u):$(id -g)" "$FOLDER"'
    if node.settings().get("own") or run(script, {"FOLDER": path}, 30)["code"] != 0:
        raise Refusal(f"{path} cannot be written.", "Choose a path under ~.")


def interactive(*command: str) -> None:
    """What `ssh` is for a node of the local provisioner."""
    os.set_inheritable(node.lock("shell", fcntl.LOCK_SH), True)
    os.chdir(node.HOME)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp("bash", ["bash", "-c", " ".join(command)] if command else ["bash"])

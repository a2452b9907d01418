"""Short commands for the launcher, and the shell of a node that has no sshd."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
from contextlib import suppress
from typing import Any

from . import node, tools
from .wire import Refusal

_OUTPUT_KEPT = 1 << 16
_SYSTEM_FOLDERS = "/usr/sbin:/sbin:/opt/rocm/bin:/snap/bin"  # which only a profile may have added


def run(script: str, env: dict[str, str], timeout: float) -> dict[str, Any]:
    """Run POSIX sh in the workdir. The exit code is None if the time ran out."""
    # A file and not a pipe, which a daemon that the script starts would hold open.
    path = f"{node.MEMORY}/output-{os.getpid()}"
    search = f"{os.environ.get('PATH', os.defpath)}:{_SYSTEM_FOLDERS}"
    with open(path, "w+b") as output:
        node.remove(path)
        process = subprocess.Popen(
            ["sh", "-c", script],
            cwd=node.WORKDIR if os.path.isdir(node.WORKDIR) else "/",  # a job may have removed it
            env=tools.on_path({**os.environ, "PATH": search, **env}),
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

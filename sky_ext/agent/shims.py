"""Programs that task files assume. A missing one is installed when it is first called."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from . import conda, node, python, tools
from .wire import Refusal

_UV = f"{node.HOME}/.cache/sky-ext/uv"


def write() -> None:
    """Nothing is installed on the user's own machines; uv and conda go into the node's home."""
    names = ["uv", "uvx", "conda"]
    if not node.settings().get("own"):
        names += ["git", "sudo"]
    if python.is_ours() and os.path.exists(f"{node.MEMORY}/vm"):
        names.append("docker")
    paths = [f"{tools.SHIMS}/{name}" for name in (*names, "activate")]
    if python.is_ours():
        # The real sudo would take root's `sudo pip` out of the environment.
        first = ["uv", "activate", *(["sudo"] if os.getuid() == 0 else [])]
        paths += [f"{tools.WRAPPERS}/{name}" for name in first]
    for path in paths:
        folder, name = os.path.split(path)
        os.makedirs(folder, exist_ok=True)
        script = f'#!/bin/sh\nexec {tools.AGENT} tool {name} "$@"\n'
        node.write(path, conda.ACTIVATE if name == "activate" else script, 0o755)


def run(name: str, *given: str) -> NoReturn:
    """What a shim does."""
    arguments = list(given)
    with _as_caller():
        if name == "sudo" and os.getuid() == 0 and (plain := _without_sudo(list(given))):
            command = plain
        elif name == "conda":
            command = [f"{conda.provide()}/bin/conda", *arguments]
        elif name in ("uv", "uvx"):
            command = [tools.find(name) or _uv(name)]
            adapt = name == "uv" and python.is_ours()
            command += python.uv_arguments(arguments) if adapt else arguments
        else:
            command = [tools.ensure(name), *arguments]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp(command[0], command)


def provide(name: str, *arguments: str) -> None:
    """For scripts that go on by themselves."""
    with _as_caller():
        if name == "conda":
            print(conda.provide())
        elif name == "miniconda3":
            conda.provide_in_home()
        elif name == "base":
            sys.exit(not conda.adopt_base(arguments))
        else:
            python.provide_pip()


@contextmanager
def _as_caller() -> Iterator[None]:
    os.environ["HOME"] = os.environ.pop("CALLER_HOME")
    try:
        yield
    except Refusal as refusal:
        sys.exit("sky-ext: " + " ".join(refusal.args))


def _without_sudo(arguments: list[str]) -> list[str] | None:
    """Root needs no sudo. Anything beyond the everyday flags gets the real one."""
    while arguments[:1] and arguments[0] in ("-E", "-H", "-n", "--preserve-env"):
        del arguments[0]
    return ["env", *arguments] if arguments and not arguments[0].startswith("-") else None


def _uv(name: str) -> str:
    path = f"{_UV}/bin/{name}"
    if not os.path.exists(path):
        pip = tools.ensure("pip3")
        with node.locked("uv"):
            if not os.path.exists(path):
                tools.call_installer(
                    "uv", [pip, "install", "-q", "--upgrade", "--target", _UV, "uv"]
                )
    return path

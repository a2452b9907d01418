"""Leads a job's references to the workdir into its own copy, so that it works as it does alone."""

from __future__ import annotations

import os
import re

from . import node

_HOMES = r"~|\$HOME|\$\{HOME\}"
_FORM = r"""(?<![\w./~])((?:{})["']?)/sky_workdir(?![\w.-])"""
# For the launcher, which does not know the node's home.
ORIGINAL = re.compile(_FORM.format(_HOMES + r"|/root|/home/[\w.-]+"))
_PROJECTS = ("pyproject.toml", "setup.py")
_HOOK = f"{node.LASTING}/editable"


def text(folder: str, given: str) -> str:
    """A script or path, with `folder` where it names the workdir.

    Only the part after the home changes, and that needs no quotes, so the quoting around it holds.
    """
    tail = os.path.relpath(node.resolve(folder), node.HOME)
    pattern = _FORM.format(f"{_HOMES}|{re.escape(node.HOME)}")
    return re.sub(pattern, lambda found: f"{found[1]}/{tail}", given)


def variables(folder: str, env: dict[str, str]) -> dict[str, str]:
    """The job's variables, redirected likewise, and with what editable.py needs."""
    env = {name: text(folder, value) for name, value in env.items()}
    copy = node.resolve(folder)
    if _has_project(copy, depth=2):
        _install_hook()
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (_HOOK, env.get("PYTHONPATH"))))
        env["SKY_EXT_WORKDIRS"] = os.pathsep.join((copy, node.WORKDIR))
    return env


def _has_project(folder: str, depth: int) -> bool:
    """Whether pip could have installed it as editable, or a folder up to `depth` below it."""
    if any(os.path.exists(f"{folder}/{name}") for name in _PROJECTS):
        return True
    if not depth:
        return False
    inner = next(os.walk(folder), ("", [], []))[1]
    paths = (f"{folder}/{name}" for name in inner)
    return any(_has_project(path, depth - 1) for path in paths if not os.path.islink(path))


def _install_hook() -> None:
    os.makedirs(_HOOK, exist_ok=True)
    with open(f"{os.path.dirname(__file__)}/editable.py", encoding="utf-8") as file:
        node.write(f"{_HOOK}/sitecustomize.py", file.read(), 0o644)

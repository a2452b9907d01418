"""On a rented controller: installs sky-ext itself, and keeps it running from boot to boot."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import time
from glob import glob

from . import node, programs
from .environment import shims
from .limits import activity

FOLDER = f"{node.PERSISTENT_DIR}/controller"
KEYS = f"{FOLDER}/keys-1.json"
HOME = f"{FOLDER}/home"  # Key files go here, since a stop may wipe the node's own home.
EDITION = f"{FOLDER}/edition"  # It changes with the code or the keys.
_COMMAND = f"{FOLDER}/sky-ext"


def install(code: str, wheel: str, extras: list[str]) -> None:
    """Install a version of sky-ext.

    Each has an environment of its own, so a failure leaves the old one whole.
    """
    activity.hold()
    folder, active = _environment(code), (node.load(EDITION) or [""])[0]
    for old in {*glob(_environment("*"))} - {folder, _environment(active)}:
        shutil.rmtree(old, ignore_errors=True)
    if not os.path.exists(f"{folder}/bin/pip"):
        if not shims.has_ensurepip():
            programs.install("venv")
        programs.call_installer("venv", [sys.executable, "-Im", "venv", "--clear", folder])
    wanted = node.resolve(wheel) + (f"[{','.join(extras)}]" if extras else "")
    # Most of the clouds' SDKs is never imported, and so need not be compiled.
    pip = [f"{folder}/bin/pip", "install", "--quiet", "--no-compile", "--disable-pip-version-check"]
    programs.call_installer("sky-ext", [*pip, wanted])


def activate(code: str, keys: dict[str, str], files: dict[str, str]) -> None:
    """Switch to an installed version, and add these keys and files to those that it has."""
    for name, text in files.items():
        os.makedirs(os.path.dirname(f"{HOME}/{name}"), 0o700, exist_ok=True)
        node.write(f"{HOME}/{name}", text)
    node.save(KEYS, {**(node.load(KEYS) or {}), **keys})
    program = shlex.quote(f"{_environment(code)}/bin/python")
    node.write(_COMMAND, f'#!/bin/sh\nexec {program} -Im sky_ext.controller.remote "$@"\n', 0o700)
    node.save(EDITION, [code, os.urandom(8).hex()])
    os.sync()  # A cloud may cut the power.
    wake()


def wake() -> None:
    if os.path.exists(_COMMAND):
        node.start_daemon("resident", _keep_running)


def _keep_running() -> None:
    while True:
        subprocess.call(["sh", _COMMAND, "attend"])
        time.sleep(1)


def _environment(code: str) -> str:
    return f"{FOLDER}/python-{code}"

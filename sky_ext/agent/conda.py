"""conda at its first use: the task's or the image's if there is one, or else Miniforge."""

from __future__ import annotations

import os
import shutil
import subprocess

from . import node, tools
from .wire import Refusal

OURS = f"{node.HOME}/miniconda3"  # where task files that were written for SkyPilot look for it
_UNFINISHED = f"{OURS}.unfinished"
_SHIPPED = ("/opt/miniforge3", "/opt/conda")  # images leave these off the PATH
_SETTING = "SKY_EXT_CONDA_INSTALLER"
_INSTALLER = "https://github.com/conda-forge/miniforge/releases/latest/download/Miniforge3-{}-{}.sh"
# `conda activate` must change the shell that calls it. conda's own function replaces this one.
FUNCTION = f"""conda() {{
  local root
  root=$({tools.AGENT} provide conda) && . "$root/etc/profile.d/conda.sh" || return
  export -f conda $(compgen -A function __conda)
  conda "$@"
}}
export -f conda"""


def provide() -> str:
    """The root of its installation."""
    shipped = () if node.settings().get("own") else _SHIPPED
    with node.locked("conda"):
        if os.path.exists(_UNFINISHED):
            shutil.rmtree(OURS, ignore_errors=True)
        for root in filter(None, (_on_path(), OURS, *shipped)):
            if os.path.exists(f"{root}/etc/profile.d/conda.sh"):
                return root
        _install()
    return OURS


def _on_path() -> str | None:
    if not (program := tools.find("conda")):
        return None
    root = os.path.dirname(os.path.dirname(os.path.realpath(program)))
    if os.path.isdir(f"{root}/conda-meta"):
        return root
    return subprocess.run(
        [program, "info", "--base"], capture_output=True, text=True
    ).stdout.strip()


def _install() -> None:
    import urllib.request
    from http.client import HTTPException

    if os.path.exists(OURS):
        raise Refusal(f"{OURS} exists, but holds no conda.", "Remove it, or finish installing.")
    system = os.uname()
    url = os.environ.get(_SETTING) or _INSTALLER.format(system.sysname, system.machine)
    installer = f"{OURS}.installer.sh"  # it insists on this ending
    try:
        with urllib.request.urlopen(url, timeout=60) as reply, open(installer, "wb") as file:
            shutil.copyfileobj(reply, file)
        node.write(_UNFINISHED, "")
        tools.call_installer("conda", ["bash", installer, "-b", "-p", OURS])
        node.remove(_UNFINISHED)
    except (OSError, ValueError, HTTPException) as error:
        raise Refusal(
            f"conda could not be fetched from {url}: {error}.",
            f"Check the node's network, or name another installer in {_SETTING}.",
        ) from error
    finally:
        node.remove(installer)

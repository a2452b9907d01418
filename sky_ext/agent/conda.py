"""conda at its first use: the task's or the image's if there is one, or else Miniforge."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

from . import dotfiles, node, python, tools
from .wire import Refusal

OURS = f"{node.HOME}/miniconda3"  # where task files that were written for SkyPilot look for it
_UNFINISHED = f"{OURS}.unfinished"
_SHIPPED = ("/opt/miniforge3", "/opt/conda")  # images leave these off the PATH
_SETTING = "SKY_EXT_CONDA_INSTALLER"
_INSTALLER = "https://github.com/conda-forge/miniforge/releases/latest/download/Miniforge3-{}-{}.sh"
_LOAD = f"""_conda_root=$({tools.AGENT} provide conda) &&
  . "$_conda_root/etc/profile.d/conda.sh" || return
  export -f conda $(compgen -A function __conda)"""
# `conda activate` must change the shell that calls it. conda's own function then replaces this one.
FUNCTION = f"""conda() {{
  case ${{1-}}:${{CONDA_PREFIX-}}${{VIRTUAL_ENV-}} in
    activate:*|deactivate:*) ;;
    install:)
      command conda "$@" || return
      {tools.AGENT} provide base "$@" || return 0
      set -- activate base;;
    *) command conda "$@"; return;;
  esac
  {_LOAD}
  conda "$@"
}}
export -f conda"""
# `source activate NAME` finds this on the PATH, which bash searches before the current folder.
ACTIVATE = f"""if [ -f ./activate ]; then . ./activate; return; fi
{_LOAD}
conda activate "$@"
"""
# Not before the line that needs it, since an earlier line may install a conda of its own there.
_WHEN_SOURCED = (
    r"[[ -e ~/miniconda3 || ! $BASH_COMMAND =~ ^(source|\.|eval)\ .*/miniconda3/ ]] || "
    f"{tools.AGENT} provide miniconda3 || :"
)


def for_script(script: str) -> str:
    """Bash that makes `source ~/miniconda3/...` a first use too."""
    if os.path.exists(OURS) or not re.search(r"""(~|HOME[}"]*)/miniconda3/""", script):
        return ""
    return f"trap {shlex.quote(_WHEN_SOURCED)} DEBUG\n"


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


def provide_in_home() -> None:
    """No link leads to the user's own conda, which a task's `rm -r ~/miniconda3/` would empty."""
    root = provide()
    if not (os.path.lexists(OURS) or node.settings().get("own")):
        os.symlink(root, OURS)


def adopt_base(arguments: Sequence[str]) -> bool:
    """After a `conda install` with no environment active: whether `python` now means base.

    Its author expects that, but packages that pip has installed must not vanish for it.
    """
    named = any(re.match("-[np]|--name|--prefix|--dry-run", word) for word in arguments)
    if named or not python.is_ours():
        return False
    if python.has_packages():
        print(
            "sky-ext: `python` does not see what conda has installed, as pip has filled another "
            "environment. To have both in one, start the script with `conda activate`.",
            file=sys.stderr,
        )
        return False
    dotfiles.write(dotfiles.BASHRC, [*dotfiles.lines(dotfiles.BASHRC), "conda activate base"])
    return True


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

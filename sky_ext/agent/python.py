"""On a default image, the one environment that `python`, `python3`, `pip` and `uv pip` mean."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from glob import glob

from . import node, tools
from .wire import Refusal

# On the ordinary disk, so that it is wiped together with the record of which setup filled it.
VENV = f"{node.HOME}/.sky_ext_python"
_VERSION = "{}.{}".format(*sys.version_info)
_INTERPRETER = f"{VENV}/bin/python{_VERSION}"
_SHIPPED = "/opt/conda/envs/py_*"  # where AMD's images have their torch, and do not activate it
_UV_COMMANDS = ("pip", "run", "tool", "add", "remove", "init", "venv")  # that `pip` may follow
_NAMES = ("python", "python3")
_LAZY_PYTHON = f"""#!/bin/sh
case " $1 $2 $3 " in
  *" -m pip "*|*" -mpip "*|*" -m venv "*|*" -m ensurepip "*) {tools.AGENT} provide pip || exit;;
esac
exec {shlex.quote(_INTERPRETER)} "$@"
"""
_LAZY_PIP = f"""#!/bin/sh
{tools.AGENT} provide pip && exec {shlex.quote(_INTERPRETER)} -m pip "$@"
"""


def is_ours() -> bool:
    """Not under the first boot script, whose nodes have their packages in the image's Python."""
    settings = node.settings()
    recent = os.path.exists(f"{node.MEMORY}/version")
    return recent and bool(settings.get("default_image")) and not settings.get("own")


def choose() -> tuple[str, dict[str, str]]:
    """Its folder, and the variables that activate it. The image's own comes first.

    VIRTUAL_ENV stays unset: it would draw uv and Poetry away from a project's own environment.
    """
    if shipped := os.environ.get("CONDA_PREFIX") or max(glob(_SHIPPED), default=None):
        return shipped, {"CONDA_PREFIX": shipped}
    if not os.path.exists(f"{VENV}/pyvenv.cfg"):
        _create()
    return VENV, {}


def provide_pip() -> None:
    """Ubuntu's Python comes without pip, and cannot make virtual environments that have it."""
    with node.locked("install"):
        has_pip = (
            subprocess.call([_INTERPRETER, "-Ic", "import pip"], stderr=subprocess.DEVNULL) == 0
        )
        try:
            if not has_ensurepip():
                tools.install("venv")
        except Refusal:
            if not has_pip:
                raise
            return
        if not has_pip:
            tools.call_installer("pip", [_INTERPRETER, "-Im", "ensurepip", "--default-pip"])
        _link_names()


def has_packages() -> bool:
    """Beyond those that come with pip."""
    found = glob(f"{VENV}/lib/*/site-packages/*.dist-info")
    return any(not os.path.basename(path).startswith(("pip-", "setuptools-")) for path in found)


def uv_arguments(arguments: list[str]) -> list[str]:
    """To a task's author, `uv pip install --system` means the environment that `python` runs."""
    if next((word for word in arguments if word in _UV_COMMANDS), None) != "pip":
        return arguments
    active = os.environ.get("CONDA_PREFIX") or VENV
    system = os.environ.pop("UV_SYSTEM_PYTHON", "").lower() in ("1", "true")
    if system or "--system" in arguments:
        os.environ["UV_PYTHON"] = f"{active}/bin/python3"
    elif _in_project() and os.environ.get("CONDA_SHLVL", "0") == "0":
        os.environ.pop("CONDA_PREFIX", None)  # we set it, and it would win over `uv venv`'s
    elif os.path.isdir(f"{active}/condabin") and not ("VIRTUAL_ENV" in os.environ or _in_project()):
        os.environ.setdefault("UV_PYTHON", f"{active}/bin/python3")  # uv passes conda's base over
    return [word for word in arguments if word != "--system"]


def _in_project() -> bool:
    """uv looks for a .venv in every folder from here up."""
    ups = range(os.getcwd().count("/") + 1)
    return any(os.path.exists(f"{'../' * up}.venv/pyvenv.cfg") for up in ups)


def _create() -> None:
    """By hand, as `venv` takes a hundred times as long, and most of that is for pip."""
    for folder in ("bin", f"lib/python{_VERSION}/site-packages"):
        os.makedirs(f"{VENV}/{folder}", exist_ok=True)
    base = os.path.realpath(sys.executable)
    _link(base, _INTERPRETER)
    for name in ("pip", "pip3"):
        node.write(f"{VENV}/bin/{name}", _LAZY_PIP, 0o755)
    if has_ensurepip() and tools.find("pip3"):
        _link_names()
    else:
        for name in _NAMES:
            node.write(f"{VENV}/bin/{name}", _LAZY_PYTHON, 0o755)
    # With the system's packages: those of the image and of apt. `pip install --user` needs it too.
    facts = f"home = {os.path.dirname(base)}\ninclude-system-site-packages = true\n"
    node.write(f"{VENV}/pyvenv.cfg", f"{facts}version = {sys.version.split()[0]}\n", 0o644)


def has_ensurepip() -> bool:
    return os.path.exists(f"{os.path.dirname(os.__file__)}/ensurepip/__init__.py")


def _link_names() -> None:
    for name in _NAMES:
        _link(os.path.basename(_INTERPRETER), f"{VENV}/bin/{name}")


def _link(target: str, path: str) -> None:
    draft = f"{path}.{os.urandom(4).hex()}"
    os.symlink(target, draft)
    os.replace(draft, path)

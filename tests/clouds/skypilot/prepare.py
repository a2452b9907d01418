"""Installs SkyPilot, and fetches all that it would download on its node, which has no way out."""

import subprocess
import sys
from pathlib import Path

from tests.fakes import cache, prepare

RELEASE = "0.14.1"
ROOT = Path(__file__).parents[3]
ENVIRONMENT = cache.FOLDER / "skypilot"
CACHE = cache.FOLDER / "skypilot-node"
PYTHON, WHEELS, REPOSITORY = CACHE / "python", CACHE / "wheels", CACHE / "repository"
TOOLS = CACHE / "tools"  # for this computer
# What SkyPilot's set-up asks of pip and uv, step by step. Each step is resolved on its own.
STEPS = [
    ["pip", "wheel", "setuptools<70"],
    ["ray[default]==2.9.3", "pydantic-core==2.41.1", "click<8.3.0"],
    [f"skypilot[runpod,remote]=={RELEASE}"],
]


def install():
    """Install SkyPilot beside this checkout, in an environment of their own. Return its Python."""
    cache.once(ENVIRONMENT, _environment, RELEASE, ROOT, (ROOT / "pyproject.toml").read_text())
    return ENVIRONMENT / "bin/python"


def fetch_downloads():
    cache.once(PYTHON, lambda prefix: cache.install_from_conda_forge(prefix, "python=3.10", "pip"))
    cache.once(WHEELS, _wheels, STEPS)
    prepare.ensure_more("skypilot-repository", _repository)
    prepare.ensure_more("skypilot-rsync", _rsync)


def _environment(folder):
    uv, python = Path(sys.executable).with_name("uv"), folder / "bin/python"
    subprocess.run([uv, "venv", "-q", "-p", sys.executable, folder], check=True)
    # One resolution, which fails if SkyPilot's requirements and ours ever conflict.
    packages = [f"skypilot[runpod,vast]=={RELEASE}", "pytest", "pytest-timeout", "jsonschema", "uv"]
    command = [uv, "pip", "install", "-q", "-p", python, *packages, "-e", f"{ROOT}[vast]"]
    subprocess.run(command, check=True)


def _wheels(folder):
    pip = [PYTHON / "bin/python", "-m", "pip", "wheel", "--quiet"]
    for step in STEPS:
        subprocess.run([*pip, "--wheel-dir", folder, *step], check=True)


def _repository():
    """The image lacks `patch`, so that the bridge's start command must install it."""
    packages = prepare._download(["patch"], prepare.ROOTS / "standard", REPOSITORY)
    prepare._index(packages, REPOSITORY)


def _rsync():
    """SkyPilot sends its files with it. Only unpacked, so that nothing is installed here."""
    root = prepare._new_root(prepare._empty(TOOLS))
    prepare._unpack(prepare._download(["rsync"], "", TOOLS / "debs"), root)
    libraries = ":".join(map(str, root.glob("usr/lib/*-gnu*")))
    script = f'#!/bin/sh\nLD_LIBRARY_PATH="{libraries}" exec "{root}/usr/bin/rsync" "$@"\n'
    prepare._write(TOOLS / "rsync", script, 0o755)

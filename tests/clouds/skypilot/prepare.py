"""Installs SkyPilot, and fetches all that it would download on its node, which has no way out."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.fakes import prepare

RELEASE = "0.14.1"
ROOT = Path(__file__).parents[3]
ENVIRONMENT = ROOT / ".cache/skypilot"
CACHE = prepare.CACHE.with_name("skypilot-node")
PYTHON, WHEELS, REPOSITORY = CACHE / "python", CACHE / "wheels", CACHE / "repository"
TOOLS = CACHE / "tools"  # for this computer
# What SkyPilot's set-up asks of pip and uv, step by step. Each step is resolved on its own.
STEPS = [
    ["pip", "wheel", "setuptools<70"],
    ["ray[default]==2.9.3", "pydantic-core==2.41.1", "click<8.3.0"],
    [f"skypilot[runpod,remote]=={RELEASE}"],
]


def install():
    """SkyPilot beside this checkout, in an environment of their own. Returns its Python."""
    uv, python = Path(sys.executable).with_name("uv"), ENVIRONMENT / "bin/python"
    subprocess.run([uv, "venv", "-q", "--clear", "-p", sys.executable, ENVIRONMENT], check=True)
    # One resolution, which fails if SkyPilot's requirements and ours ever conflict.
    packages = [f"skypilot[runpod,vast]=={RELEASE}", "pytest", "pytest-timeout", "jsonschema", "uv"]
    command = [uv, "pip", "install", "-q", "-p", python, *packages, "-e", f"{ROOT}[vast]"]
    subprocess.run(command, check=True)
    return python


def _python():
    shutil.rmtree(PYTHON, ignore_errors=True)
    create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
    subprocess.run([*create, "--prefix", PYTHON, "python=3.10", "pip"], check=True)


def _wheels():
    pip = [PYTHON / "bin/python", "-m", "pip", "wheel", "--quiet"]
    for step in STEPS:
        subprocess.run([*pip, "--wheel-dir", WHEELS, *step], check=True)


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


if __name__ == "__main__":
    prepare.become_root()
    try:
        install()
        prepare._step("skypilot-python", _python)
        prepare._step("skypilot-wheels", _wheels, STEPS)
        prepare._step("skypilot-repository", _repository)
        prepare._step("skypilot-rsync", _rsync)
    except (RuntimeError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))

"""The bridge, in the real SkyPilot. The checks themselves are in inside_skypilot.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fakes import network

ROOT = Path(__file__).parents[2]
ENVIRONMENT = ROOT / ".cache/skypilot"
UV = Path(sys.executable).with_name("uv")
PACKAGES = ["skypilot[runpod,vast]==0.14.1", "pytest", "pytest-timeout", "jsonschema", "uv"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_skypilot_provisions_through_the_bridge(tmp_path):
    python = ENVIRONMENT / "bin/python"
    subprocess.run([UV, "venv", "-q", "--clear", "-p", sys.executable, ENVIRONMENT], check=True)
    # One resolution, which fails if SkyPilot's requirements and ours ever conflict.
    install = [UV, "pip", "install", "-q", "-p", python, *PACKAGES, "-e", f"{ROOT}[vast]"]
    subprocess.run(install, check=True)
    variables = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
    }
    checks = Path(__file__).with_name("inside_skypilot.py")

    with network.inside():  # from its first import on, SkyPilot has no way out
        done = subprocess.run(
            [python, "-m", "pytest", "-q", "--tb=short", checks], cwd=ROOT, env=variables
        )

    assert done.returncode == 0

"""The bridge, in the real SkyPilot. The checks themselves are in inside_skypilot.py."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.clouds.skypilot import prepare
from tests.fakes import network


@pytest.fixture(scope="session")
def python(prepared):
    return prepare.install()


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_skypilot_provisions_through_the_bridge(python, tmp_path):
    variables = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
    }
    checks = Path(__file__).with_name("inside_skypilot.py")

    with network.inside():  # from its first import on, SkyPilot has no way out
        done = subprocess.run(
            [python, "-m", "pytest", "-q", "--tb=short", checks], cwd=prepare.ROOT, env=variables
        )

    assert done.returncode == 0

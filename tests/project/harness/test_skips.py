"""CI cannot go green by skipping."""

import os
import subprocess
import sys
from pathlib import Path

SKIPPERS = """
import pytest

def test_ordinary():
    pytest.skip()

@pytest.mark.live
def test_live():
    pytest.skip()
"""


def test_in_ci_only_a_live_test_may_be_skipped(tmp_path):
    (tmp_path / "test_skippers.py").write_text(SKIPPERS)
    project = str(Path(__file__).parents[3])
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "tests.conftest", "-m", "live or not live"],
        cwd=tmp_path,
        env=os.environ | {"CI": "1", "PYTHONPATH": project, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert "FAILED test_skippers.py::test_ordinary" in done.stdout
    assert "1 failed, 1 skipped" in done.stdout

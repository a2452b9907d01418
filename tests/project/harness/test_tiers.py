"""Marks put each test in its tier, the seed draws the samples, and test modules stand alone."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import tiers
from tests.support.manual import ROOT

MARKED = """
import pytest

def test_quick(): pass

def test_heavy(vast): pass

@pytest.mark.full
def test_long(): pass

@pytest.mark.sample(3)
@pytest.mark.parametrize("cloud", "abc")
@pytest.mark.parametrize("fault", "xyz")
def test_table(cloud, fault): pass
"""


@pytest.fixture
def collected(tmp_path):
    (tmp_path / "test_marked.py").write_text(MARKED)

    def collect(*arguments, seed="0"):
        variables = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        said = subprocess.check_output(
            [sys.executable, "-m", "pytest", "-q", "--co", "-p", "tests.conftest", *arguments],
            cwd=tmp_path,
            env=os.environ | variables | {tiers.SEED_VARIABLE: seed},
            text=True,
        )
        assert f"{tiers.SEED_VARIABLE}={seed}" in said
        return re.findall(r"::test_(.*)", said)

    return collect


def test_pytest_alone_runs_the_quick_tier_and_a_named_file_runs_whole(collected):
    assert collected() == ["quick"]
    assert len(collected("test_marked.py")) == 12


def test_a_sample_has_every_value_and_varies_with_the_seed_alone(collected):
    in_ci = ("-m", "slow and not full")

    heavy, *drawn = collected(*in_ci)

    assert heavy == "heavy" and len(drawn) == 3
    assert set("abcxyz") <= set("".join(case.removeprefix("table") for case in drawn))
    assert collected(*in_ci) == [heavy, *drawn] != collected(*in_ci, seed="1")


def test_no_module_imports_a_test_module():
    imports_a_test = re.compile(r"(?m)^\s*(from|import) tests\b.*\btest_\w+")
    files = (ROOT / "tests").rglob("*.py")

    assert [file.name for file in files if imports_a_test.search(file.read_text())] == []

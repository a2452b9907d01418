"""What holds for any save, wherever it is cut and whatever a node claims that it holds."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from sky_ext.agent.checkpoints import saves
from tests.support.tiers import SEED

FOLDER = ["folder", 0o755, 0, 0, []]
EMPTY = ["file", 0o644, 0, 0, []]


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [100, pytest.param(3000, marks=pytest.mark.full)])
@pytest.mark.timeout(1800)
def test_a_restored_folder_is_one_that_the_job_really_had(tmp_path, rounds):
    command = [sys.executable, "-m", "tests.checkpoints.cuts", SEED, str(rounds)]
    env = {"HOME": tmp_path, "SKY_EXT_HOME": tmp_path / "laptop"}

    done = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True)

    assert not done.returncode, done.stderr.decode()
    counts = json.loads(done.stdout)
    assert counts.keys() == {"saved", "given up", "save cut", "restore cut", "restored"}


@pytest.mark.parametrize(
    "entries",
    [
        {"../out": EMPTY},
        {"/etc/out": EMPTY},
        {"a": FOLDER, "a/..": FOLDER},
        {"link": ["link", 0o777, 0, 0, ["/etc"]], "link/out": EMPTY},
        {"twin": ["twin", 0o644, 0, 0, ["../secret"]]},
        {"file": ["file", 0o644, 0, 1, ["../../secret"]]},
        {"file": ["file", 0o644, 0, 1, []]},
        {"device": ["device", 0o644, 0, 0, []]},
    ],
)
def test_a_list_that_leads_out_of_the_folder_is_refused(entries):
    assert saves.part_of({".": FOLDER, "file": EMPTY})

    with pytest.raises(saves.Damaged):
        saves.part_of({".": FOLDER, **entries})

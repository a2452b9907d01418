"""A market that is sold out takes few lines, and a launch that waits for it can be seen."""

import re

import pytest

from tests.clusters.race.track import LAUNCH, creates, rows
from tests.fakes.waiting import eventually


@pytest.mark.parametrize("options", [(), ("--race", "3")])
def test_a_sold_out_round_is_one_line(cli, vast, options):
    vast.sold_out = True

    said = cli.run(*LAUNCH, *options, "true", check=False).stderr

    assert len(creates(vast)) >= 20
    assert len(re.findall(r"(?m)^  vast", said.partition("Error:")[2])) == 1
    assert len(said.partition("No limit is set")[2].splitlines()) < 16


@pytest.mark.parametrize("ending", ["stock", "down", "kill"])
def test_a_launch_shows_as_waiting_between_its_tries(cli, runpod, ending):
    runpod.sold_out = True
    launch = cli.start(*LAUNCH, "-r", "echo ran")
    launch.wait_for("Trying again in")

    (row,) = eventually(lambda: [row for row in rows(cli) if "waiting for" in row["reason"]])

    assert (row["name"], row["status"], row["hourly_cost"]) == ("train", "INIT", 0)
    assert "no longer any instances" in row["reason"]
    assert "gone" not in cli.run("status", "train", "--refresh").output
    assert "gone" not in cli.run("queue", "train", check=False).output
    if ending == "stock":
        runpod.sold_out = False
    elif ending == "down":
        cli.run("down", "--all", "-y")
    else:
        launch.kill()
    assert ("ran" in launch.wait().stdout) == (ending == "stock")
    assert not [row for row in rows(cli) if "waiting for" in row["reason"]]

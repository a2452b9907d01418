"""Asking for a race, and what the plan says of it."""

import pytest

from tests.clusters.race.track import LAUNCH, creates


@pytest.mark.parametrize(
    ("settings", "keys", "flags", "race"),
    [
        ({}, {}, [], None),
        ({}, {}, ["--race=3"], (3, 0)),
        ({}, {}, ["--race-after", "3m"], (2, 180)),
        ({}, {"race": 4, "race_after": "90s"}, ["--race", "3"], (3, 90)),
        ({"race": 3}, {}, [], (3, 0)),
        ({"race": 3}, {"race_after": "1m"}, [], (2, 60)),
        ({"race": 3}, {"race": False}, [], None),
        ({"race_after": "3m"}, {"race_after": "1m"}, ["--race", "1"], None),
    ],
)
def test_a_flag_wins_over_the_task_and_the_task_over_the_settings(
    cli, runpod, task_file, settings, keys, flags, race
):
    cli.configure(**settings)

    plan = cli.run(*LAUNCH, task_file(run="true", **keys), *flags, "--dryrun", "-o", "json").json

    assert (plan["race"] and (plan["race"]["size"], plan["race"]["after"])) == race


@pytest.mark.parametrize(
    "flag", ["--race=0", "--race=-1", "--race=9", "--race=2.5", "--race=yes", "--race-after=3"]
)
def test_a_bad_value_is_refused_before_anything_is_rented(cli, runpod, flag):
    result = cli.run(*LAUNCH, flag, "true", check=False)

    assert (result.exit_code, creates(runpod)) == (2, [])
    assert flag.partition("=")[0] in result.stderr


@pytest.mark.parametrize(("limit", "hours"), [([], 0.25), (["--max-duration", "6m"], 0.1)])
def test_the_plan_states_the_most_that_a_race_can_cost(cli, runpod, limit, hours):
    asked = (*LAUNCH, "--race", "3", *limit, "--dryrun", "true")

    plan = cli.run(*asked, "-o", "json").json

    race = plan["race"]
    assert race["loser_cost"] == pytest.approx(plan["ceiling"] * hours, abs=0.02)
    assert race["loser_cost"] >= plan["ceiling"] * hours
    assert race["most_cost"] == pytest.approx(race["loser_cost"] * 10, abs=1e-4)
    assert f"the race at most ${race['most_cost']:.2f}" in " ".join(cli.run(*asked).stdout.split())


def test_your_own_machines_do_not_race(cli):
    said = cli.run("launch", "--infra", "local", "--race", "3", "--dryrun", "true").output

    assert "There is no race" in said

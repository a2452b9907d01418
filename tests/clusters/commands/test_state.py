"""The state file: its format, and what happens when it cannot be used."""

import json
import sqlite3
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from sky_ext import parallel
from sky_ext.agent.wire import PROTOCOL
from sky_ext.errors import ClusterError
from sky_ext.state import database, rentals
from sky_ext.state.records import Rental

LAUNCH = ("launch", "-y", "-c", "work", "--infra", "runpod", "--gpus", "L4", "true")


def test_a_corrupt_file_is_named_before_anything_is_created(cli, runpod):
    cli.state.mkdir()
    (cli.state / "state.db").write_text("not a database" * 100)

    result = cli.run(*LAUNCH, check=False)

    assert result.exit_code == 1
    assert "state.db is corrupt" in result.stderr
    assert runpod.calls == []


@pytest.mark.parametrize("spare_kb", [0, 4, 12])
def test_a_full_disk_is_named_before_anything_is_created(cli, runpod, spare_kb):
    cli.state.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", cli.state], check=True)
    try:
        cli.status()
        (cli.state / "spare").write_bytes(bytes(spare_kb << 10))
        subprocess.run(["dd", "if=/dev/zero", f"of={cli.state}/filler"], capture_output=True)
        (cli.state / "spare").unlink()

        result = cli.run(*LAUNCH, check=False)
    finally:
        subprocess.run(["umount", "-l", cli.state], check=True)

    assert result.exit_code == 1
    assert "Free some disk space" in result.stderr
    assert [call for call in runpod.calls if call.kind != "read"] == []


def test_a_newer_schema_is_left_alone(cli):
    cli.status()
    with sqlite3.connect(cli.state / "state.db") as connection:
        connection.execute(f"PRAGMA user_version = {database.VERSION + 1}")

    assert "Upgrade sky-ext" in cli.run("status", check=False).stderr


def test_a_version_1_file_opens_whole(cli):
    """The dump is what the first release wrote. It never changes."""
    cli.state.mkdir()
    with sqlite3.connect(cli.state / "state.db") as connection:
        connection.executescript(Path(__file__).with_name("state_v1.sql").read_text())

    row = cli.status()["kept"]

    assert (row["status"], row["infra"], row["num_nodes"]) == ("UP", "runpod/RO/EU-RO-1", 1)
    assert row["limits"]["max_cost"] == 20
    assert list(row["nodes"][0]["endpoints"]) == ["8080"]
    assert [each["name"] for each in cli.run("cost-report", "-a", "-o", "json").json] == [
        "kept",
        "past",
    ]
    assert cli.run("volumes", "ls", "-o", "json").json[0]["used_by"] == ["kept"]
    assert cli.run("launch", "-c", "kept", "--dryrun", "--gpus", "L4", "-o", "json").json["choices"]


def test_an_agent_refuses_a_node_that_a_newer_one_set_up(cli):
    cli.run("launch", "-y", "-c", "work", "--infra", "local")
    (settings,) = cli.state.glob("local/*/head/.sky_ext/node.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"protocol": PROTOCOL + 1}))

    assert "Upgrade sky-ext" in cli.run("exec", "work", "true", check=False).stderr
    cli.run("down", "-y", "work")
    assert cli.state.stat().st_mode & 0o777 == 0o700


def test_a_typo_in_config_yaml_does_not_keep_a_machine_billing(cli, runpod):
    cli.run(*LAUNCH)
    cli.configure(autostpo=5)

    assert "autostpo" in cli.run("down", "-y", "work").stderr
    assert runpod.holdings() == []


def test_a_healthy_file_is_never_called_corrupt(cli):
    cli.run("launch", "-y", "-c", "work", "--infra", "local")
    for verb in ("logs", "ssh", "status", "queue", "down"):
        assert "corrupt" not in cli.run(verb, "caf\udce9", input="y\n", check=False).stderr
    with sqlite3.connect(cli.state / "state.db") as connection:
        connection.execute("UPDATE rentals SET data = json_set(data, '$.later', 1)")

    assert "Upgrade sky-ext" in cli.run("status", check=False).stderr


def test_two_rentals_can_share_a_name_and_only_one_can_claim_it(cli, runpod, cloud_env):
    cli.run(*LAUNCH)
    winner = rentals.named("work")
    loser = rentals.begin(replace(winner, name_on_cloud=f"{winner.name_on_cloud}0", claimed=False))

    with pytest.raises(ClusterError, match="Another launch"):
        rentals.claim(loser)

    assert rentals.all_named("work") == [winner, loser]
    assert "Job 2 succeeded" in cli.run("exec", "work", "true").stderr
    cli.run("down", "-y", "work")
    assert (rentals.present(), runpod.holdings()) == ([], [])


def test_of_two_claims_at_the_same_moment_one_is_refused(cli, runpod, cloud_env):
    cli.run(*LAUNCH)
    model = replace(rentals.named("work"), name="raced", claimed=False)
    attempts = [rentals.begin(replace(model, name_on_cloud=f"raced-{n}")) for n in range(8)]

    outcomes = parallel.attempt_all(rentals.claim, attempts)

    assert Counter(map(type, outcomes)) == {Rental: 1, ClusterError: 7}

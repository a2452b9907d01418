"""Machines with no record are found, priced and removable. Other people's are left alone."""

import shutil

import pytest

from tests.fakes import cloud as fakes
from tests.fakes import faults, images


@pytest.mark.parametrize("name", fakes.names())
def test_machines_are_found_after_the_state_folder_is_deleted(cli, guarded, start_fake, name):
    cloud = start_fake(name)
    guarded(cloud)
    rate = cli.status()["work"]["hourly_cost"]
    shutil.rmtree(cli.state)

    orphan = cli.status(refresh=True)["work"]
    assert (orphan["status"], orphan["num_nodes"]) == ("ORPHAN", 1)
    assert orphan["hourly_cost"] == pytest.approx(rate, rel=0.1)

    cli.run("down", "-y", "--all")
    assert cloud.nodes
    cli.run("down", "-y", "work")
    assert cloud.holdings() == []


def test_leftovers_and_volumes_are_orphans_too(cli, runpod, guarded):
    user, password = images.LOGIN
    login = {"USERNAME": user, "PASSWORD": password, "SERVER": "docker.io"}
    flags = [f"--secret=SKYPILOT_DOCKER_{key}={value}" for key, value in login.items()]
    guarded(runpod, *flags, resources={"image_id": images.PRIVATE})
    cli.run("volumes", "create", "work", "--infra", "runpod/EU-RO-1", "--size", "100", "-y")
    runpod.delete_node(runpod.pods[0])
    shutil.rmtree(cli.state)

    found = cli.status(refresh=True)
    assert "registry login" in found.pop("work")["reason"]
    ((volume_name, volume),) = found.items()
    assert volume["hourly_cost"] > 0

    cli.run("down", "-y", "work")
    assert [each.split()[0] for each in runpod.holdings()] == ["volume"]
    cli.run("down", "-y", volume_name)
    assert runpod.holdings() == []


def test_another_owners_machines_are_listed_only_when_asked_and_never_touched(cli, runpod, guarded):
    cli.configure(owner_id="colleague")
    guarded(runpod)
    shutil.rmtree(cli.state)
    cli.configure(owner_id="me")

    refreshed = cli.run("status", "--refresh", "-o", "json")
    assert refreshed.json == []
    assert "Other owners' sky-ext machines or disks are billing on your RunPod" in refreshed.stderr
    assert "$0.00" not in refreshed.stderr
    (theirs,) = cli.run("status", "--all-owners", "-o", "json").json
    assert theirs["owner"]
    for name in ("work", theirs["name"]):
        assert cli.run("down", "-y", name, check=False).exit_code == 1
    assert len(runpod.pods) == 1


def test_an_orphan_and_a_new_cluster_of_one_name_are_kept_apart(cli, runpod, guarded):
    guarded(runpod)
    (old,) = runpod.pods
    shutil.rmtree(cli.state)
    guarded(runpod)

    rows = cli.status(refresh=True)
    assert rows.pop("work")["status"] == "UP"
    cli.run("down", "-y", *rows)

    assert len(runpod.pods) == 1
    assert old not in runpod.pods


def test_a_cloud_that_cannot_be_asked_is_not_taken_to_have_no_orphan(cli, runpod):
    runpod.inject(faults.status(403), times=None)

    assert "Could not look for orphans on runpod" in cli.run("status", "--refresh").stderr
    result = cli.run("down", "-y", "work", check=False)
    assert result.exit_code == 1
    assert "could not be asked" in result.stderr


def test_the_cost_report_has_past_clusters_and_stopped_disks(cli, runpod, guarded):
    guarded(runpod)
    running = cli.status()["work"]["hourly_cost"]
    assert f"Total: ${running:.2f}/h" in cli.run("status").stdout.splitlines()[-1]
    cli.run("down", "-y", "work")
    guarded(runpod)
    cli.run("stop", "-y", "work")

    stopped, gone = cli.run("cost-report", "-o", "json").json
    later, same = cli.run("cost-report", "-o", "json").json

    assert (stopped["status"], gone["status"]) == ("STOPPED", "GONE")
    assert gone["spent"] == pytest.approx(running * gone["running_seconds"] / 3600, abs=2e-5)
    assert gone == same
    assert 0 < stopped["hourly_cost"] < running
    assert later["running_seconds"] == stopped["running_seconds"]
    assert later["spent"] >= stopped["spent"] > 0


def test_a_short_name_that_fits_two_orphans_deletes_neither(cli):
    long_names = [f"llama-finetune-experiment-2026-run{number}" for number in (1, 2)]
    for name in long_names:
        cli.run("launch", "-y", "-c", name, "--infra", "local")
    (cli.state / "state.db").unlink()

    first, second = cli.status(refresh=True)
    assert cli.run("down", "-y", long_names[0], check=False).exit_code == 2
    cli.run("down", "-y", first)
    assert second in cli.run("down", "-y", long_names[0], check=False).stderr

    assert [path.name for path in cli.state.glob("clusters/*")] == [second]
    assert [path.name for path in cli.state.glob("local/*")] == [second]


def test_a_name_that_this_home_has_used_never_means_another_homes_cluster(cli, runpod, guarded):
    cli.configure(owner_id="shared")
    other = {"SKY_EXT_HOME": shutil.copytree(cli.state, cli.home / "other")}
    cli.run("launch", "-y", "-c", "work", "--infra", "runpod", "--gpus", "L4", env=other)
    (theirs,) = runpod.pods

    asked = cli.run("down", "work", input="n\n", check=False).stderr
    assert "work is an orphan" in asked
    assert "Another cluster named work has your owner_id" in guarded(runpod).stderr
    cli.run("down", "-y", "work")
    assert "Left alone" in cli.run("down", "-y", "work").stderr
    for verb, name in (("stop", "work"), ("down", "Work")):
        assert cli.run(verb, "-y", name, check=False).exit_code == 1
    assert (runpod.pods, runpod.is_billing(theirs)) == ([theirs], True)

    (full_name,) = cli.status(refresh=True)
    assert full_name.startswith("sx-work-")
    assert "is an orphan" in cli.run("stop", "-y", full_name).stderr
    assert not runpod.is_billing(theirs)
    cli.run("down", "-y", full_name)
    assert runpod.holdings() == []

"""The `volumes` verbs, and a task's `volumes` key."""

from tests.fakes import faults

CREATE = ("volumes", "create", "data", "--infra", "runpod/US-KS-2", "--size", "120", "-y")


def test_a_volume_pins_the_place_outlives_clusters_and_goes_only_when_unused(
    cli, runpod, task_file
):
    def launch(run):
        task = task_file(resources={"accelerators": "L4"}, volumes={"/data": "data"}, run=run)
        return cli.run("launch", task, "-c", "work", "-y")

    cli.run(*CREATE)
    launch("echo kept > /data/file")
    assert cli.status()["work"]["infra"].endswith("US-KS-2")
    assert "of which volumes" in cli.run("status").stdout
    assert "used by work" in cli.run("volumes", "delete", "data", "-y", check=False).stderr

    cli.run("down", "-y", "work")
    assert launch("cat /data/file").stdout == "kept\n"
    cli.run("down", "-y", "work")
    cli.run("volumes", "delete", "data", "-y")

    assert runpod.holdings() == []
    assert "no volume named 'data'" in cli.run("volumes", "delete", "data", check=False).stderr


def test_a_killed_create_is_finished_and_a_forgotten_volume_adopted_by_id(cli, runpod):
    runpod.inject(faults.after(lambda: creating.kill()), on="POST /v2/network-volumes")
    creating = cli.start(*CREATE)
    creating.wait()
    assert "unconfirmed" in cli.run("volumes", "ls").stdout

    cli.run(*CREATE)
    (volume,) = cli.run("volumes", "ls", "-o", "json").json
    assert runpod.holdings() == [f"volume {volume['id']}"]

    cli.run("volumes", "delete", "data", "--purge", "-y")
    cli.run("volumes", "create", "old", "--infra", "runpod", "--id", volume["id"])
    assert "120 GB" in cli.run("volumes", "ls").stdout
    assert cli.status(refresh=True) == {}


def test_another_account_cannot_make_a_volume_seem_gone(cli, runpod):
    cli.run(*CREATE)
    runpod.switch_account()

    assert "cannot see" in cli.run("volumes", "delete", "data", "-y", check=False).stderr
    assert "data" in cli.run("volumes", "ls").stdout

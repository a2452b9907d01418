"""Several commands at once."""

from tests.fakes import faults
from tests.fakes.waiting import eventually

POD = ("--infra", "runpod", "--gpus", "L4", "-y")


def test_two_launches_of_one_name_give_one_cluster(cli, runpod):
    launches = [cli.start("launch", "-c", "same", *POD, "hostname") for _ in range(2)]

    first, second = (each.wait(check=True).stdout for each in launches)

    assert first == second
    assert len([call for call in runpod.calls if call.kind == "create"]) == 1


def test_twenty_launches_give_twenty_clusters(cli):
    names = [f"c{number:02}" for number in range(20)]
    launches = [cli.start("launch", "-c", name, "-y", "--infra", "local", "true") for name in names]
    for each in launches:
        each.wait(check=True)

    assert {name: row["status"] for name, row in cli.status().items()} == dict.fromkeys(names, "UP")
    cli.run("down", "-y", "c0*")
    assert list(cli.status()) == names[10:]
    cli.run("down", "-y", "--all")
    assert list(cli.state.glob("local/*")) == []


def test_down_interrupts_a_launch_that_is_waiting(cli, runpod):
    runpod.spoil_next(never_starts=True)
    launching = cli.start("launch", "-c", "slow", *POD, "true")
    eventually(lambda: runpod.pods)
    assert cli.status(refresh=True)["slow"]["status"] == "INIT"

    cli.run("down", "-y", "slow")

    assert runpod.holdings() == []
    assert "interrupted this command" in launching.wait().stderr
    assert (runpod.holdings(), cli.status()) == ([], {})


def test_down_interrupts_a_launch_that_waits_for_capacity(cli, runpod):
    runpod.sold_out = True
    launching = cli.start("launch", "-c", "slow", "--retry-until-up", *POD, "true")
    launching.wait_for("Trying again")

    cli.run("down", "-y", "slow")

    assert launching.wait().exit_code == 1
    assert runpod.holdings() == []


def test_one_cluster_that_will_not_go_stops_no_other_and_purge_forgets_it(cli, runpod):
    for name in ("stuck", "fine"):
        cli.run("launch", "-c", name, *POD)
    stuck = runpod.pods[0]
    refused = faults.status(403)
    runpod.inject(
        refused, lambda call: call.kind == "delete" and stuck.id in call.request.path, times=None
    )

    result = cli.run("down", "-y", "stuck", "fine", check=False)

    assert result.exit_code == 1
    assert stuck.id in result.stderr
    assert runpod.pods == [stuck]
    assert {name: row["status"] for name, row in cli.status().items()} == {"stuck": "DELETING"}

    assert "may still be billing" in cli.run("down", "-y", "--purge", "stuck").stderr
    assert cli.status() == {}
    (orphan,) = cli.status(refresh=True).values()
    assert (orphan["status"], orphan["name"][:9]) == ("ORPHAN", "sx-stuck-")

"""`down` and `stop` end the rented controller's jobs for good, and lose no finished work."""

import pytest

from tests.fakes import faults
from tests.fakes.waiting import eventually
from tests.support.jobs import L4, WAIT, billing, has_recorded_an_end, let_go, rented
from tests.support.rented import NAME, key_flags, up, working

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.usefixtures("index")]

RUN = f"touch /tmp/begun; {WAIT}; echo work >made"
MACHINE = "t-1-1"


@pytest.fixture
def controller(cli, pods):
    return up(cli, pods, *key_flags(cli, pods))[1]


def launch(jobs, pods, controller, result="made"):
    jobs.launch("-d", "-n", "t", *L4, "--results", result, RUN)
    return working(pods, controller)


def test_stop_all_ends_a_job_whose_machine_was_never_seen(cli, jobs, pods, controller):
    launch(jobs, pods, controller)

    cli.run("stop", "-y", "--all", timeout=300)

    assert not billing(pods)
    jobs.until("CANCELLED")
    assert rented(pods) == 2


def test_down_all_starts_a_stopped_controller_to_end_its_job(cli, jobs, pods, controller):
    launch(jobs, pods, controller)
    cli.run("stop", "-y", NAME)

    cli.run("down", "-y", "--all", timeout=300)

    assert pods.holdings() == [] and jobs.row()["status"] == "CANCELLED"


def test_down_of_its_machine_collects_the_job_or_keeps_the_disk(cli, jobs, pods, controller):
    node = launch(jobs, pods, controller)
    cli.run("stop", "-y", NAME)
    let_go(node)
    eventually(lambda: has_recorded_an_end(node))

    refusal = pods.inject(faults.status(400), on="start", times=None)
    kept = cli.run("down", "-y", MACHINE, check=False, timeout=300)
    assert kept.exit_code == 1 and node in pods.nodes and not billing(pods)
    refusal.cancel()
    cli.run("down", "-y", MACHINE, timeout=300)

    assert jobs.until_ended()["status"] == "SUCCEEDED" and pods.nodes == [controller]
    assert (cli.cwd / "made").read_text() == "work\n" and rented(pods) == 2


def test_the_advice_about_a_machine_that_it_has_kept_works(cli, jobs, pods, controller):
    node = launch(jobs, pods, controller, "elsewhere")
    let_go(node)
    eventually(lambda: jobs.row()["kept_on"] and node not in billing(pods), 120)
    there = ("ssh", NAME, "~/.sky_ext/controller/sky-ext")

    advice = f"{NAME} '{there[2]}'"
    assert advice in cli.run("start", "-y", MACHINE, check=False).stderr
    assert f"{advice} start {MACHINE}" in jobs.row()["remarks"][-1][0]
    cli.run(*there, "start", MACHINE, "--no-setup", "-y")
    cli.run(*there, "download", MACHINE, "made", "/tmp")
    cli.run("download", NAME, "/tmp/made", ".")

    assert (cli.cwd / "made").read_text() == "work\n"
    cli.run("down", "-y", MACHINE)
    assert jobs.row()["kept_on"] is None


def test_the_volume_of_a_deleted_controller_is_kept_for_its_results(
    cli, jobs, pods, controller, task_file
):
    let_go(launch(jobs, pods, controller))
    eventually(lambda: pods.nodes == [controller], 120)
    pods.delete_node(controller)

    again = ("up", "--infra", "runpod", *key_flags(cli, pods))
    for command in (again, ("down",)):
        refused = cli.run("controller", *command, "-y", check=False, timeout=300)
        assert refused.exit_code == 1 and "volume is kept" in refused.stderr
    assert f"/old: {NAME}" in cli.run("jobs", "queue").stderr

    run = "cat $(find /old -path '*/outbox/*' -name made)"
    rescue = task_file(resources=pods.one_node, volumes={"/old": NAME}, run=run)
    assert "work" in cli.run("launch", "-y", "-c", "rescue", rescue).stdout
    cli.run("down", "-y", "rescue")
    cli.run("controller", "down", "-y", "--force")
    assert pods.holdings() == []

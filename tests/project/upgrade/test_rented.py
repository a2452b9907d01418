"""Today's code takes over the controller and the gateway that a release has rented."""

import pytest

from tests.fakes.waiting import eventually
from tests.project.upgrade.comparing import contents, opened_whole, shapes
from tests.project.upgrade.conftest import WAIT, each_of
from tests.services import driver
from tests.support.history import WITH_CONTROLLER
from tests.support.jobs import Jobs
from tests.support.rented import story, up, working

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), each_of(WITH_CONTROLLER)]


@pytest.mark.usefixtures("index")
def test_its_controller_gets_todays_code_and_hands_over_all_results(cli, released, jobs, pods):
    _, controller = up(released, pods, "--key", f"RUNPOD_API_KEY={pods.second_key()}")

    def submit(command, name, *others):
        flags = ("--infra", "runpod", "--gpus", "L4", "--secret", "TOKEN=only in memory")
        run = f"echo began; touch /tmp/begun; {WAIT}; echo {name} ${{#TOKEN}} >>out"
        Jobs(command).launch("-d", *flags, "--results", f"out=runs/{name}", run, timeout=600)
        return working(pods, controller, *others)

    ended = submit(released, "ended")
    preempted = submit(released, "preempted", ended)
    listings = ("status --refresh", "jobs queue", "controller status", "cost-report")
    old = shapes(released, listings)
    assert {"mirror controller", "mirror job", "mirror results"} <= opened_whole(cli)
    ended.machine.run("touch /tmp/go")
    eventually(lambda: ended not in pods.nodes, 120, lambda: story(controller))

    new = submit(cli, "new", preempted)
    assert sorted(old - shapes(cli, listings)) == []
    pods.preempt(preempted)
    for pod in (new, working(pods, controller, preempted, new)):
        pod.machine.run("touch /tmp/go")

    eventually(lambda: pods.nodes == [controller], 120, lambda: story(controller))
    cli.run("controller", "down", "-y")
    rows = [(row["status"], row["recoveries"]) for row in jobs.rows()]
    assert rows == [("SUCCEEDED", 0), ("SUCCEEDED", 1), ("SUCCEEDED", 0)]
    assert [jobs.log(number).count("began\n") for number in (1, 2, 3)] == [1, 2, 1]
    expected = {f"{name}/out": f"{name} 14\n" for name in ("ended", "preempted", "new")}
    assert contents(cli.cwd / "runs") == expected
    assert pods.holdings() == []


def test_its_gateway_answers_throughout_and_after_a_reboot(cli, released, azure, pods, authority):
    azure.boot_delay = 0
    released.run("gateway", "up", "front", "--infra", "azure", "-y")
    (vm,) = azure.nodes
    old, new = (
        driver.Service(each, name, pods.one_node)
        for each, name in ((released, "old"), (cli, "new"))
    )
    old.up("--gateway", "front")
    old.tls = new.tls = authority.client()
    listings = ("gateway status", "serve status", "status")
    printed = shapes(released, listings)
    assert {"gateways", "services"} <= opened_whole(cli)
    old.cli = cli

    with old.load() as outcomes:
        assert sorted(printed - shapes(cli, listings)) == []
        new.up("--gateway", "front", word="new")
        assert new.ask()["word"] == "new"

    assert driver.failures(outcomes) == [] and {each["replica"] for each in outcomes} == {1}
    azure.restart_node(vm)  # today's agent then starts it from the release's files
    eventually(lambda: vm.machine.boots == 2 and old.answers() and new.answers(), 120)
    for web in (old, new):
        web.down()
    cli.run("gateway", "down", "front", "-y")
    assert (azure.holdings(), pods.holdings(), cli.status()) == ([], [], {})

"""A service on a rented gateway, kept by the rented controller."""

import pytest

from tests.fakes.command import fork_server
from tests.fakes.waiting import eventually
from tests.services import driver
from tests.support.rented import NAME, story, up

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.usefixtures("index")]


def test_with_the_laptop_dead_a_service_heals_and_scales(cli, azure, runpod, authority):
    runpod.boot_delay = 0
    azure.add_identity("renter", "Owner")
    keys = ("--key", "REQUESTS_CA_BUNDLE=/etc/ssl/certs/ca-certificates.crt")
    _, controller = up(cli, azure, "--identity", "renter", *keys, "--key", "RUNPOD_API_KEY")
    own = set(azure.holdings())
    cli.run("gateway", "up", "front", "--infra", "azure", "-y", timeout=300)
    web = driver.Service(cli, resources=runpod.one_node)
    policy = {"min_replicas": 1, "max_replicas": 2, "target_in_flight_per_replica": 2}
    policy.update(upscale_delay_seconds=0, window_seconds=2)
    said = web.up("--gateway", "front", "--secret", "WORD=hush", replica_policy=policy).stderr
    web.tls = authority.client()
    assert "this computer may sleep" in said
    assert not cli.controller()
    assert cli.status().keys() == {NAME, "gateway-front", "web-replica-1"}
    assert "Service web (READY, 1/1 replicas)" in cli.run("status").stdout
    fork_server().ask("end all")

    runpod.delete_node(runpod.nodes[0])
    eventually(web.answers, 120, lambda: story(controller))
    assert [web.ask()[key] for key in ("replica", "word")] == [2, "hush"]
    with web.load(clients=6, sleep=0.5) as outcomes:
        eventually(lambda: len({each["replica"] for each in outcomes[:]}) == 2, 120)

    azure.restart_node(controller)
    eventually(lambda: controller.machine.boots == 2)
    assert web.answers()
    assert "listens" in web.run("logs", "2", "--no-follow", timeout=300).stdout
    bad = web.update(run="echo no such model; exit 1", check=False)
    assert "no such model" in bad.stderr
    web.update(word="two")
    web.token = web.run("token", "--rotate").stdout.strip()
    assert web.ask()["word"] == "two"
    assert "the service web" in cli.run("controller", "down", "-y", check=False).stderr

    web.down()
    cli.run("gateway", "down", "front", "-y")
    assert (runpod.holdings(), set(azure.holdings())) == ([], own)
    cli.run("controller", "down", "-y")
    assert azure.holdings() == []
    assert cli.run("gateway", "status").stdout == "No gateways.\n"
    assert "gateway-front" in cli.run("cost-report").stdout

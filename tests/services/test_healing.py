"""Replicas on the fake clouds: tunnels, losses, spot, and what happens when this computer fails."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fakes.waiting import eventually
from tests.services import driver
from tests.services.driver import PORT, creations, failures, node_of, station_of

pytestmark = pytest.mark.slow


def test_replicas_publish_nothing_and_are_replaced_when_lost_or_sick(cli, web, runpod):
    web.resources, runpod.boot_delay = runpod.one_node, 0
    web.up(replicas=2, readiness_probe={**driver.PROBE, "consecutive_failure_threshold_timeout": 2})
    web.wait_for({1: "READY", 2: "READY"})

    machine = node_of(runpod, web, 1).machine
    assert list(machine.published) == [22]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((machine.public_address, PORT))
    search = "grep -rahso 'sx-[0-9a-f]*' ~/.sky_ext/ /dev/shm"
    assert web.token not in machine.run(search, check=False)

    with web.load(clients=4) as outcomes:
        eventually(lambda: {each["replica"] for each in outcomes[:]} == {1, 2})
        runpod.delete_node(node_of(runpod, web, 1))
        web.wait_for({2: "READY", 3: "READY"})
    assert len(failures(outcomes)) <= 4

    sick = web.ask("/fall-sick")["replica"]
    web.wait_for({5 - sick: "READY", 4: "READY"})
    ended = {each["id"]: each["status"] for each in web.status()["replicas"] if each["ended"]}
    assert ended == {1: "PREEMPTED", sick: "FAILED_PROBING"}
    assert len(runpod.nodes) == 2

    said = cli.run("down", "web-replica-4", "-y").stderr
    assert "the service web, which ends with it" in said
    eventually(lambda: not cli.controller())
    assert (runpod.holdings(), cli.run("serve", "status").stdout) == ([], "No services.\n")
    assert cli.run("cost-report").stdout.count("web-replica-") == 4


def test_traffic_outlives_the_controller_and_replicas_do_not_outlive_the_laptop(cli, web, runpod):
    web.resources, runpod.boot_delay = runpod.one_node, 0
    cli.configure(grace_period=1)
    web.up("--secret", "KEY=hush", gateway_silence_seconds=8)

    driver.kill_controller(cli)
    assert [event["number"] for event in web.stream(13, 1)] == list(range(13))
    assert (web.ask()["replica"], cli.controller()) == (1, None)

    (station,) = station_of(cli)
    os.kill(station, signal.SIGKILL)
    eventually(lambda: not runpod.nodes)

    assert "rents no replica until the next request" in cli.run("cost-report").stderr
    web.wait_for({})
    eventually(lambda: web.is_listening() and web.request(Authorization=None).status == 401)
    assert "rents no replica until a request arrives" in web.run("status").stdout
    assert "asleep until a request arrives" in cli.run("status").stdout
    assert (web.status()["status"], creations(runpod)) == ("NO_REPLICA", 1)

    with ThreadPoolExecutor() as pool:
        held = pool.submit(web.ask)
        eventually(lambda: "lacks the secret KEY" in web.run("status").stdout)
        web.run("status", env={"KEY": "hush"})
        assert held.result()["replica"] == 2
    assert not web.status()["asleep"]
    web.down()
    assert runpod.holdings() == []


def test_on_demand_covers_for_spot_until_that_is_back(web, vast, runpod):
    vast.boot_delay = runpod.boot_delay = 0
    spot, on_demand = ({**cloud.one_node, "use_spot": True} for cloud in (vast, runpod))
    web.resources = {"any_of": [spot, on_demand]}
    web.up(replica_policy={"min_replicas": 1, "dynamic_ondemand_fallback": True})
    assert web.status()["replicas"][0]["machine"].endswith("spot")

    vast.sold_out = True
    vast.preempt(vast.nodes[0])
    web.wait_for({2: "PENDING", 3: "READY"})
    assert (vast.nodes, len(runpod.nodes), web.ask()["replica"]) == ([], 1, 3)

    with web.load(clients=1) as outcomes:
        vast.sold_out = False
        web.wait_for({2: "READY"})
    assert (failures(outcomes), runpod.nodes) == ([], [])
    web.down()
    assert vast.holdings() == []


def test_the_cap_holds_even_during_an_update(cli, web, runpod):
    web.resources, runpod.boot_delay = runpod.one_node, 0
    price = cli.run("launch", web.file(), "--dryrun", "-o", "json").json["choices"][0][
        "hourly_cost"
    ]
    policy = {"min_replicas": 2, "max_hourly_cost": price * 1.5}
    refused = cli.run("serve", "up", web.file(replica_policy=policy), "-y", check=False)
    assert (refused.exit_code, runpod.holdings()) == (2, [])

    policy.update(min_replicas=1, max_replicas=5, target_qps_per_replica=0.001)
    policy.update(upscale_delay_seconds=0)
    web.up(replica_policy=policy)
    with web.load(clients=1):
        result = web.update(word="two", replica_policy=policy, check=False)

    assert "max_hourly_cost leaves" in result.stderr
    assert len([call for call in runpod.calls if call.kind == "create"]) == 1
    assert web.ask()["word"] == "one"


def test_a_replica_can_race(cli, web, runpod):
    web.resources, runpod.boot_delay = runpod.one_node, 0
    cli.configure(race=3)
    runpod.spoil_next(2, never_starts=True)

    web.up(replicas=1)

    assert sum(call.kind == "create" for call in runpod.calls) == 3
    eventually(lambda: len(runpod.nodes) == 1)
    assert web.ask("/")["replica"] == 1
    cli.run("serve", "down", "web", "-y")
    assert runpod.holdings() == []

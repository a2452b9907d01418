"""Every way in which a service could go on renting or billing with nobody looking has an end."""

import json
import socket
import time
from contextlib import closing

import pytest

from tests.fakes.waiting import eventually
from tests.services.driver import creations
from tests.support.laptop import unwritable

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

AT_ZERO = {"min_replicas": 0, "max_replicas": 1, "window_seconds": 1, "downscale_delay_seconds": 1}


@pytest.fixture
def web(web, cli, runpod):
    web.resources, runpod.boot_delay = dict(runpod.one_node), 0
    cli.configure(grace_period=1)
    return web


def code_of(reply):
    return reply.status, json.loads(reply.text)["error"]["code"]


def wait_for_status(web, status, timeout=120):
    eventually(lambda: time.sleep(0.5) or web.status()["status"] == status, timeout, web.status)


@pytest.mark.full
def test_a_version_that_has_served_and_then_only_crashes_ends_as_failed(cli, web, runpod):
    web.up(run='[ "$SKYPILOT_SERVE_REPLICA_ID" = 1 ] || export LIFE=0.1; exec python3 server.py')
    eventually(lambda: web.status()["proven"])
    web.ask()
    eventually(lambda: web.status()["recent_requests"])

    runpod.delete_node(runpod.nodes[0])

    wait_for_status(web, "FAILED", 240)
    eventually(lambda: not cli.controller())
    assert (creations(runpod), runpod.holdings()) == (4, [])
    assert code_of(web.request()) == (503, "failed")


def test_after_a_sleep_only_a_request_rents_again(cli, web, runpod):
    web.up(gateway_silence_seconds=8)

    with cli.asleep():
        eventually(lambda: not runpod.nodes)

    wait_for_status(web, "NO_REPLICA")
    assert web.request(Authorization="Bearer wrong").status == 401
    cli.run("status", "--refresh")
    assert (web.status()["asleep"], creations(runpod)) == (True, 1)
    assert web.ask()["replica"] == 2


def test_max_cost_ends_the_bill_with_this_computer_off_and_an_update_can_raise_it(cli, web, runpod):
    web.resources["max_cost"] = 0.61 * 2 * 30 / 3600
    assert "even if this computer is off" in web.up(replicas=2).stderr
    web.wait_for({1: "READY", 2: "READY"})

    cli.power_off()
    eventually(lambda: not runpod.nodes, 90)

    wait_for_status(web, "LIMIT_REACHED")
    eventually(lambda: not cli.controller())
    assert code_of(web.request()) == (503, "max_cost")
    del web.resources["max_cost"]
    refused = web.update(check=False)
    assert ("--max-cost" in refused.stderr, creations(runpod)) == (True, 2)
    spent = web.status()["spent"]
    web.update("--max-cost", "5")
    assert (web.ask()["replica"], web.status()["max_cost"]) == (3, 5)
    assert web.status()["spent"] > spent


def test_a_changed_limit_is_on_the_replicas_when_the_update_returns(cli, web, runpod):
    web.up("--max-duration", "5h")
    too_low = web.update("--max-duration", "1s", check=False)
    assert ("Nothing was changed" in too_low.stderr, web.status()["max_duration"]) == (True, 18000)

    web.update("-d", "--max-duration", f"{time.time() - web.status()['created'] + 20:.0f}s")
    cli.power_off()

    eventually(lambda: not runpod.nodes, 90)
    assert "as last seen" in web.run("status").stdout
    wait_for_status(web, "LIMIT_REACHED")
    web.wait_for({})
    assert web.status()["replicas"] == []


def test_a_slip_at_a_prompt_ends_no_service_that_is_in_use(cli, web):
    web.up()

    with web.websocket():
        eventually(lambda: web.status()["requests_in_flight"])
        for words, told in [
            ("stop web-replica-1", "also ends the service web"),
            ("serve down web", "cuts the requests that are open"),
        ]:
            assert told in cli.run(*words.split(), terminal=True, input="\n", check=False).output

    assert web.ask()["replica"] == 1


def test_max_duration_in_config_yaml_bounds_a_service_in_use(cli, web, runpod):
    cli.configure(max_duration="25s")
    web.up()

    with web.load(clients=1):
        wait_for_status(web, "LIMIT_REACHED")
        eventually(lambda: not cli.controller())

    assert (creations(runpod), runpod.holdings()) == (1, [])
    assert code_of(web.request()) == (503, "max_duration")


@pytest.mark.full
def test_behind_a_rented_gateway_idle_replicas_end_with_this_computer_off(
    cli, web, runpod, azure, authority
):
    azure.boot_delay = 0
    cli.run("gateway", "up", "front", "--infra", "azure", "-y")
    plan = web.up("--gateway", "front", replica_policy={**AT_ZERO, "downscale_delay_seconds": 10})
    web.tls = authority.client()
    assert "a request cannot wake the service then" in plan.stderr
    assert "At zero, a request with a token rents a replica" in plan.stderr

    cli.power_off()
    assert len(list(web.stream(35, 1))) == 35, "A replica that is in use stays."
    eventually(lambda: not runpod.nodes, 90)

    assert code_of(web.request(timeout=120)) == (503, "no_controller")
    wait_for_status(web, "NO_REPLICA")
    assert creations(runpod) == 1
    assert web.ask()["replica"] == 2


def test_strangers_cannot_keep_waking_a_service_that_checks_its_own_keys(web, runpod):
    web.up(replica_policy=AT_ZERO, auth="passthrough", envs={"OWN_KEY": "right"})
    web.wait_for({})

    for _ in range(5):
        assert code_of(web.request(Authorization=None)) == (401, "no_key")
        time.sleep(0.3)
    assert (web.replicas(), creations(runpod)) == ({}, 1)
    assert web.ask(Authorization="Bearer right")["replica"] == 2

    for _ in range(3):
        web.wait_for({})
        assert web.request(Authorization="Bearer wrong").status == 401
    wait_for_status(web, "FAILED")
    assert code_of(web.request(Authorization="Bearer wrong")) == (503, "failed")
    assert creations(runpod) == 5


def test_a_request_with_no_key_is_not_held_for_a_replica_that_is_draining(web, runpod):
    web.up(replica_policy={**AT_ZERO, "downscale_delay_seconds": 5}, auth="passthrough")
    with closing(web.connect()) as connection:
        # A request with no key is no load, so this one only keeps the replica from going.
        assert web.send(connection, "/stream?count=300&gap=1", Authorization=None).status == 200
        web.wait_for({1: "DRAINING"})

        eventually(lambda: web.request(Authorization=None, timeout=20).status != 200)
        assert code_of(web.request(Authorization=None)) == (401, "no_key")

        assert web.ask()["replica"] == 1, "A request with a key takes the replica back."
    assert creations(runpod) == 1


@pytest.mark.usefixtures("served_rclone")
def test_a_replica_with_unsaved_files_is_stopped_and_kept(cli, web, runpod, store):
    store.put("runs", {})
    store.refuse_writes()
    mount = {"~/out": {"source": "s3://runs", "mode": "MOUNT_CACHED"}}
    task = {"file_mounts": mount, "secrets": store.variables["secrets"]}
    web.up(
        run="echo only copy >~/out/log; exec python3 server.py",
        task=task,
        envs=store.variables["envs"],
    )
    (node,) = runpod.nodes

    said = web.update(word="two").stderr

    assert "web-replica-1 has files that its buckets may lack. It is stopped and kept" in said
    assert (web.replicas(), runpod.is_billing(node)) == ({1: "KEPT", 2: "READY"}, False)
    assert "Traceback" not in "".join(p.read_text() for p in cli.state.glob("logs/controller*"))
    refused = web.run("down", "-y", check=False)
    assert (refused.exit_code, "serve down web --force" in refused.stderr) == (1, True)
    eventually(lambda: not cli.controller())
    assert (runpod.nodes, web.is_listening()) == ([node], None)
    assert "web-replica-1 has files" in cli.run("status").stdout
    web.run("down", "-y", "--force")
    assert (runpod.holdings(), cli.run("serve", "status").stdout) == ([], "No services.\n")


def test_a_service_whose_port_is_taken_stops_billing_and_can_be_moved(cli, web, runpod):
    web.up(gateway_silence_seconds=20)
    cli.power_off()

    with socket.create_server(("127.0.0.1", port := int(web.url.rpartition(":")[2]))):
        wait_for_status(web, "GATEWAY_FAILED")
        assert "serve update web --port" in web.run("status").stdout
        eventually(lambda: not runpod.nodes, 90)
        web.wait_for({})
        web.url = web.run("update", "--port", port + 1).stdout.strip()

    assert (web.url, creations(runpod)) == (f"http://127.0.0.1:{port + 1}", 1)
    assert web.ask()["replica"] == 2
    web.url = web.run("update", "--port", port).stdout.strip()
    assert (web.url, web.ask()["replica"]) == (f"http://127.0.0.1:{port}", 2)


def test_serve_down_ends_the_bill_although_the_disk_is_full(cli, web, runpod):
    web.up()
    cli.power_off()

    with unwritable(cli.state, "full", size="150m"):
        ended = web.run("down", "-y", check=False)
        cli.power_off()

    assert "machines are deleted" in ended.stderr and runpod.holdings() == []

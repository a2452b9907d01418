"""The flags that act only once something has gone wrong."""

import pytest

from tests.fakes import faults
from tests.fakes.waiting import eventually
from tests.support.buckets import mounted

pytestmark = pytest.mark.slow

POD = ("--infra", "runpod", "--gpus", "L4", "-y")
GATEWAY = "from sky_ext.state import gateways; gateways.put(gateways.GatewayRecord('front'))"


@pytest.mark.parametrize("verb", [("launch", "-c"), ("start",)], ids=lambda words: words[0])
def test_a_stopped_cluster_waits_for_capacity_only_when_asked(cli, runpod, verb):
    runpod.boot_delay = 0
    cli.run("launch", "-c", "work", *POD)
    cli.run("stop", "work", "-y")
    runpod.sold_out = True
    assert cli.run(*verb, "work", "-y", check=False).exit_code == 1

    waiting = cli.start(*verb, "work", "-y", "-r")
    waiting.wait_for("Trying again in")
    runpod.sold_out = False

    waiting.wait(check=True)
    assert cli.status()["work"]["status"] == "UP"


@pytest.mark.parametrize("verb", ["stop", "down"])
def test_force_goes_ahead_although_a_bucket_is_not_saved(cli, with_rclone, store, launch, verb):
    pods = with_rclone("runpod")
    store.put("runs", {"old.pt": "old\n"})
    launch({"/out": mounted("s3://runs")}, "true", resources=pods.one_node)
    (node,) = pods.nodes
    node.machine.run("echo new >/out/new.pt")
    pods.restart_node(node)  # which loses the bucket's keys
    eventually(lambda: node.machine.console().count("sky-ext: ready") == 2)
    assert cli.run(verb, "train", "-y", check=False).exit_code == 1

    forced = cli.run(verb, "train", "-y", "--force")

    assert "not saved" in forced.stderr
    assert not any(map(pods.is_billing, pods.nodes))


def test_purge_forgets_a_gateway_that_cannot_be_deleted(cli, runpod):
    runpod.boot_delay = 0
    cli.run("launch", "-c", "gateway-front", *POD, prelude=GATEWAY)
    runpod.inject(faults.status(403), "delete", times=None)
    assert "nobody to confirm" in cli.run("gateway", "down", "front", check=False).stderr
    assert cli.run("gateway", "down", "front", "-y", check=False).exit_code == 1

    cli.run("gateway", "down", "front", "-y", "--purge")

    assert cli.status() == {} and len(runpod.nodes) == 1


def test_purge_forgets_the_controllers_volume_and_leaves_it(cli, runpod):
    place = ("--infra", "runpod/EU-RO-1", "--size", "10")
    cli.run("volumes", "create", "sky-ext-controller", *place, "-y")

    cli.run("controller", "down", "--purge")

    assert cli.run("volumes", "ls", "-o", "json").json == [] and runpod.holdings()


def test_an_unguarded_controller_needs_a_word(cli, azure):
    azure.role = "Contributor"
    words = ("controller", "up", "--infra", "azure/eastus", "--key", "A=1")

    refused = cli.run(*words, check=False)
    accepted = cli.run(*words, "--accept-unenforced-limits", check=False)

    assert "cannot be enforced" in refused.stderr and "Run it at" not in refused.stderr
    assert "Run it at" in accepted.stderr

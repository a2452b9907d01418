"""A broken plugin is reported, and breaks no other cloud."""

import pytest

pytestmark = pytest.mark.slow

# Its offer is the cheapest, so a launch tries it first.
WORKING = """
from sky_ext.provision.local import *
from sky_ext.provision.offers import Capabilities, Offer

CAPABILITIES = Capabilities("Acme", "container")

def list_offers(request, settings):
    return [Offer("acme", "cheap", "", 0.5, gpu="L4", gpu_count=1, disk_gb=9999)]

def list_clusters(settings):
    return []

def crash(*arguments):
    raise KeyError("oops")
"""
CRASHING = "check_credentials = list_offers = list_clusters = crash"
FAULTS = {
    "import error": ("import acme_sdk", "acme_sdk"),
    "exit at import": ("raise SystemExit('no licence')", "no licence"),
    "missing function": (f"{WORKING}\ndel terminate_instances", "lacks terminate_instances"),
    "crash in a call": (f"{WORKING}\n{CRASHING}", "oops"),
    "exit in a call": (f"{WORKING}\ndef crash(*_): raise SystemExit('oops')\n{CRASHING}", "oops"),
}


@pytest.mark.parametrize(("source", "cause"), FAULTS.values(), ids=FAULTS)
def test_it_is_reported_and_the_other_clouds_work(cli, runpod, install, source, cause):
    runpod.boot_delay = 0
    install("acme", "acme_plugin", source)

    checked = {row["cloud"]: row for row in cli.run("check", "-o", "json").json}
    assert checked["runpod"]["ready"]
    assert checked["acme"]["status"] == "broken" and cause in checked["acme"]["problem"]

    launched = cli.run("launch", "-y", "-c", "train", "--gpus", "L4:1", "echo trained")
    assert "trained" in launched.stdout and cause in launched.stderr

    refreshed = cli.run("status", "--refresh", "-o", "json")
    assert [row["status"] for row in refreshed.json] == ["UP"]
    assert "acme" in refreshed.stderr and cause in refreshed.stderr

    cli.run("down", "-y", "train")
    assert runpod.holdings() == []


@pytest.mark.parametrize("function", ["node_setup", "run_instances"])
def test_a_crash_while_launching_fails_over_to_another_cloud(cli, runpod, install, function):
    runpod.boot_delay = 0
    install("acme", "acme_plugin", f"{WORKING}\n{function} = crash")

    result = cli.run("launch", "-y", "-c", "train", "--gpus", "L4:1", "echo trained")

    assert "trained" in result.stdout
    assert "acme plugin" in result.stderr and "oops" in result.stderr
    assert cli.status()["train"]["infra"].startswith("runpod")


def test_the_cluster_of_a_plugin_that_breaks_later_is_kept(cli, install):
    source = WORKING.replace('"container"', '"own"')
    module = install("acme", "acme_plugin", source)
    cli.run("launch", "-y", "-c", "theirs", "--infra", "acme", "true")
    module.write_text(f"{source}\nlist_clusters = terminate_instances = crash")

    refreshed = cli.run("status", "--refresh", check=False)
    assert refreshed.exit_code == 1 and "oops" in refreshed.output
    failed = cli.run("down", "-y", "theirs", check=False)
    assert failed.exit_code == 1 and "acme plugin" in failed.stderr
    assert "theirs" in cli.status()

    module.write_text(source)
    cli.run("down", "-y", "theirs")
    assert cli.status() == {}

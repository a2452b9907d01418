"""The scenario table: a cluster's life, on every cloud. test_failures.py is its second half."""

import contextlib
import re
import socket

import pytest

from sky_ext.provision.offers import Feature
from tests.clusters.lifecycle.trial import (
    CLOUDS,
    NAME,
    assert_explains,
    capabilities,
    every_cloud_and_pod,
    everywhere,
)
from tests.fakes import images
from tests.fakes.sites import as_cloud
from tests.fakes.waiting import eventually

SERVE = """
import socket
server = socket.create_server(("", 8123))
while True:
    with server.accept()[0] as client:
        client.sendall(b"served")
"""


@everywhere(in_ci=["ssh", "slurm", "k8s"])
def test_launch_exec_refresh_relaunch_down_and_down_again(trial):
    (trial.cli.cwd / "data.txt").write_text("synced")
    task = {"workdir": ".", "envs": {"WORD": "it's $x"}, "setup": "echo set up >mark"}
    launched = trial.launch(run='echo "$(cat data.txt), $(cat mark), $WORD"', **task)
    assert "synced, set up, it's $x" in launched.stdout
    nodes = trial.node_ids()
    assert trial.billing() == nodes != []

    row = trial.row()
    assert (row["status"], row["num_nodes"]) == ("UP", 1)
    assert row["infra"].startswith(trial.cloud.name)
    assert (row["hourly_cost"] > 0) == (not trial.capabilities.traits.is_free)

    failed = trial.run("exec", "cat mark; exit 7", check=False)
    assert (failed.exit_code, "set up" in failed.stdout) == (7, True)

    assert "hello from 0" in trial.launch().stdout
    misfit = trial.cli.run(*trial.task(), "--num-nodes", "2", check=False)
    assert misfit.exit_code in (1, 2)
    assert re.search(r"2 nodes|nodes.*2", misfit.stderr), misfit
    assert trial.node_ids() == nodes

    trial.down()
    trial.down()


@everywhere(in_ci=["ssh", "slurm", "k8s"], having=Feature.MULTI_NODE)
def test_every_node_runs_the_job_and_a_lost_worker_degrades_the_cluster(trial):
    run = 'echo "rank $SKYPILOT_NODE_RANK of $SKYPILOT_NUM_NODES:" $SKYPILOT_NODE_IPS'
    output = trial.launch(run=run, num_nodes=2).stdout
    seen = dict(re.findall(r"rank (\d) of 2: (\S+ \S+)", output))
    assert seen.keys() == {"0", "1"}, output
    assert seen["0"] == seen["1"]
    assert len(trial.billing()) == 2

    trial.cloud.delete_node(trial.cloud.nodes[1])

    if trial.capabilities.traits.queues and not trial.is_pod:  # The allocation ends as a whole.
        eventually(lambda: not trial.billing())
    assert trial.status() == "DEGRADED"
    trial.down()


@everywhere(in_ci=["ssh", "slurm"], having=Feature.STOP)
def test_a_stop_ends_the_bill_and_a_start_brings_back_the_workdir_jobs_and_ports(trial):
    trial.launch(run="echo kept >file; echo first job", resources={"ports": [8123]})
    nodes = trial.node_ids()

    trial.run("stop")
    assert (trial.billing(), trial.status()) == ([], "STOPPED")
    assert_explains(trial.run("exec", "true", check=False), "start")

    trial.run("start")
    assert (trial.billing(), trial.status(refresh=False)) == (nodes, "UP")
    assert "first job" in trial.run("logs", "1").stdout
    assert "kept" in trial.run("exec", "cat file").stdout

    trial.run("exec", "-d", f"python3 -c '{SERVE}'")
    with way_to_port(trial) as endpoint:
        eventually(lambda: greeting(endpoint) == b"served", explain=lambda: endpoint)
    trial.down()


@pytest.mark.full
@pytest.mark.parametrize("trial", ["k8s_plain"], indirect=True)
def test_a_port_that_a_later_launch_adds_has_an_endpoint_on_the_pod(trial):
    trial.launch(resources={"ports": [8123]})
    trial.launch(resources={"ports": [8124]})

    (node,) = trial.cloud.nodes
    for port in (8123, 8124):
        endpoint = trial.run("status", "--endpoint", port).stdout.strip()
        assert endpoint == f"{node.machine.address}:{port}"
    trial.down()


@contextlib.contextmanager
def way_to_port(trial):
    """Yield its endpoint, or a forwarded port where this computer has no route to the node."""
    if not (trial.is_pod or (trial.is_site and trial.cloud.workers[0].lans)):
        yield trial.run("status", "--endpoint", "8123").stdout.strip()
        return
    tunnel = trial.cli.start("ssh", NAME, "-N", "-L", "8123:localhost:8123")
    yield "127.0.0.1:8123"
    tunnel.interrupt()
    tunnel.wait()


def greeting(endpoint):
    host, port = endpoint.rsplit(":", 1)
    try:
        with socket.create_connection((host, int(port)), timeout=30) as connection:
            return connection.recv(16)
    except ConnectionError:
        return None


@everywhere(in_ci=["ssh"])
def test_refresh_follows_a_restart_a_stop_and_a_deletion_behind_our_back(trial, quick):
    trial.launch(run="echo kept >file")
    (node,) = trial.cloud.nodes

    trial.cloud.restart_node(node)
    trial.until_back()
    assert "kept" in trial.run("exec", "cat file").stdout

    trial.cloud.stop_node(node)
    assert trial.status() == trial.status_when_off

    trial.cloud.delete_node(node)
    if trial.is_pod and trial.cloud.keeps_disks:  # Only a pod can see into a claim.
        refused = trial.run("start", check=False)
        assert_explains(refused, "no longer on the volume claim")
        assert "disk is kept" not in refused.stderr
    # Whatever the node leaves behind, such as its network, keeps the cluster in sight.
    status = trial.status()
    assert status in (("DEGRADED", "DELETING") if trial.cloud.holdings() else (None,))
    trial.down()


@pytest.mark.full
@pytest.mark.parametrize("trial", ["k8s_plain"], indirect=True)
def test_a_stop_that_would_delete_the_disk_is_refused_with_its_reason(trial):
    reason = trial.capabilities.lacks[Feature.STOP]
    assert_explains(trial.launch(check=False, resources={"autostop": "5m"}), reason)
    assert trial.creates() == []

    trial.launch(run="echo kept >file")
    assert_explains(trial.run("stop", check=False), reason)
    assert_explains(trial.run("autostop", "-i", "1s", check=False), reason)
    assert "kept" in trial.run("exec", "cat file").stdout
    trial.down()


@every_cloud_and_pod(having=Feature.DOCKER_IMAGE)
def test_the_images_own_variables_and_path_reach_setup_and_run(trial, quick):
    report = 'echo "{}: $(image-tool), $IMAGE_GREETING"'
    launched = trial.launch(
        setup=report.format("setup"),
        run=report.format("run"),
        resources={"image_id": f"docker:{images.WITH_ENV}"},
    )
    for step in ("setup", "run"):
        assert f"{step}: image tool, {images.ENV['IMAGE_GREETING']}" in launched.output
    trial.down()


REQUESTS = {
    Feature.SPOT: {"resources": {"use_spot": True}},
    Feature.DOCKER_IMAGE: {"resources": {"image_id": "docker:debian:12"}},
    Feature.MULTI_NODE: {"num_nodes": 2},
    Feature.PORTS: {"resources": {"ports": [8123]}},
    Feature.MOUNT_ANYWHERE: {"file_mounts": {"/opt/data": "."}},
    Feature.RESULTS_ANYWHERE: {"results": {"/tmp/out": "out"}},
}


@pytest.mark.parametrize(
    ("trial", "feature"),
    [
        pytest.param(place, feature, marks=() if place in CLOUDS else pytest.mark.full)
        for place in CLOUDS + as_cloud.PLACES
        for feature in REQUESTS
        if feature in capabilities(place).lacks
    ],
    indirect=["trial"],
)
def test_what_a_cloud_cannot_do_is_refused_with_its_reason_before_any_create(trial, feature):
    refused = trial.launch(check=False, **REQUESTS[feature])
    assert refused.exit_code != 0
    assert trial.capabilities.lacks[feature] in " ".join(refused.stderr.split())
    assert trial.creates() == []
    trial.assert_nothing_is_left()


@pytest.mark.parametrize("trial", ["runpod"], indirect=True)
def test_a_mistyped_key_or_a_bad_name_is_refused_before_any_call(trial):
    (trial.cli.cwd / "typo.yaml").write_text("run: 'true'\nresources:\n  acelerators: L4\n")
    typo = trial.cli.run("launch", "typo.yaml", "-c", NAME, "-y", check=False)
    assert typo.exit_code == 2
    assert re.search(r"(?s)(:|line )3\b.*accelerators", typo.stderr), typo

    bad_name = trial.cli.run("launch", "true", "-c", "my cluster!", "-y", check=False)
    assert_explains(bad_name, "not a valid cluster name", exit_code=2)
    assert trial.cloud.calls == []

"""The scenario table's second half: what goes wrong, and what the user is told."""

import pytest

from sky_ext.provision.offers import Feature
from tests.clusters.lifecycle.trial import NAME, assert_explains, every_cloud, every_cloud_and_pod
from tests.fakes import faults, images
from tests.fakes.machine import Gpus
from tests.fakes.sites.kubernetes import PYTHON
from tests.fakes.waiting import eventually

ALWAYS = 1000
TROUBLES = {
    "no key": (lambda cloud: cloud.remove_key(), "credentials|API key"),
    "wrong key": (lambda cloud: cloud.use_wrong_key(), "reject|refuse|invalid"),
    "low balance": (
        lambda cloud: setattr(cloud, "low_balance", True),
        "balance|credit|pay|billing",
    ),
    "429": (lambda cloud: cloud.inject(faults.throttled(), times=None), "429|rate|too many"),
    "502": (lambda cloud: cloud.inject(faults.html_502(), times=None), "502|unavailable"),
}
BAD_OFFERS = {
    "sold out": (lambda cloud: setattr(cloud, "sold_out", True), "capacity|sold out|available"),
    "vanishes": (lambda cloud: cloud.spoil_next(ALWAYS, vanishes=True), "vanished|disappeared"),
}


@every_cloud(rented=True)
@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_launch_that_cannot_work_says_why_and_leaves_nothing(trial, trouble):
    arrange, cause = TROUBLES[trouble]
    arrange(trial.cloud)
    assert_explains(trial.launch(check=False), cause)
    trial.assert_nothing_is_left()


@every_cloud(rented=True)
@pytest.mark.parametrize("trouble", BAD_OFFERS)
def test_when_no_offer_gives_a_machine_the_launch_says_why_and_leaves_nothing(trial, trouble):
    resources = trial.cheapest()
    arrange, cause = BAD_OFFERS[trouble]
    arrange(trial.cloud)
    assert_explains(trial.launch(check=False, resources=resources), cause)
    assert trial.creates()
    trial.assert_nothing_is_left()


@every_cloud(rented=True)
def test_a_machine_that_never_starts_is_deleted_at_the_deadline(trial, quick):
    trial.cli.configure(provision_timeout=1, pull_timeout=1)
    trial.cloud.spoil_next(ALWAYS, never_starts=True)
    refused = trial.launch(check=False, resources=trial.cheapest())
    assert_explains(refused, "did not|not .* after|timed out|still not over")
    assert trial.creates()
    trial.assert_nothing_is_left()


@every_cloud(rented=True)
def test_ctrl_c_while_provisioning_deletes_what_was_made(trial):
    trial.cloud.spoil_next(never_starts=True)
    launching = trial.cli.start(*trial.task())
    eventually(lambda: trial.cloud.nodes, explain=lambda: launching.stderr)
    launching.interrupt()
    assert launching.wait().exit_code == 130
    trial.assert_nothing_is_left()


@every_cloud_and_pod(having=Feature.DOCKER_IMAGE)
def test_an_image_that_cannot_be_bootstrapped_fails_at_once_and_says_what_it_lacks(trial, quick):
    refused = trial.launch(check=False, resources={"image_id": f"docker:{images.NO_PACKAGES}"})
    assert_explains(refused, "python3|sshd|openssh")
    assert len(trial.creates()) == 1
    trial.assert_nothing_is_left()


@pytest.mark.full
@pytest.mark.parametrize("trial", ["k8s_plain"], indirect=True)
def test_a_pod_that_its_patch_keeps_from_starting_blames_the_patch_and_not_the_image(trial):
    failing = {"name": "fetch", "image": PYTHON, "command": ["sh", "-c", "echo no data; exit 3"]}
    lacking = {"envFrom": [{"secretRef": {"name": "absent"}}]}
    for spec, cause in (
        ({"initContainers": [failing]}, "fetch exits with code 3, and its log ends: no data"),
        ({"containers": [lacking]}, '(?s)"absent" not found.*Check pod_config'),
    ):
        trial.cloud.site.introduce(trial.cli, pod_config={"spec": spec})
        refused = trial.launch(check=False)
        assert_explains(refused, cause)
        assert "Use an image" not in refused.stderr
    trial.assert_nothing_is_left()


@every_cloud(rented=True)
def test_a_wrong_gpu_is_given_back_and_passing_faults_are_ridden_out(trial, quick):
    trial.cloud.spoil_next(gpu=Gpus("NVIDIA GeForce GTX 1080", 1, 8192))
    rules = [
        trial.cloud.inject(faults.throttled(), on="create"),
        trial.cloud.inject(faults.html_502(), on="read"),
    ]
    launched = trial.launch(run="nvidia-smi -L")
    assert "GTX 1080" in launched.stderr
    assert "GPU 0" in launched.stdout
    assert "GTX 1080" not in launched.stdout
    assert [rule.hits for rule in rules] == [1, 1]
    assert len(trial.cloud.nodes) == 1
    trial.down()


@every_cloud(rented=True)
def test_a_record_stays_until_the_cloud_confirms_that_the_cluster_is_gone(trial, quick):
    trial.launch()
    (node,) = trial.cloud.nodes

    node.unknown_state = trial.cloud.new_state
    assert node.unknown_state.lower() in trial.cli.run("status", "--refresh").stdout.lower()
    node.unknown_state = None

    outage = trial.cloud.inject(faults.html_502(), times=None)
    unasked = trial.cli.run("status", "--refresh", check=False)
    assert NAME in unasked.stdout
    assert "stale" in unasked.output
    outage.cancel()

    refusal = trial.cloud.inject(faults.status(500), on="delete", times=None)
    assert_explains(trial.run("down", check=False), "500|internal")
    assert (trial.node_ids(), trial.status(refresh=False)) == ([node.id], "DELETING")
    refusal.cancel()
    trial.down()


@every_cloud(rented=True)
def test_another_account_cannot_close_the_record_and_a_rotated_key_can(trial, quick):
    trial.launch()
    nodes = trial.node_ids()

    trial.cloud.switch_account()
    refreshed = trial.cli.run("status", "--refresh", check=False)
    assert NAME in refreshed.stdout
    assert "account" in refreshed.output
    assert_explains(trial.run("down", check=False), "account")
    assert trial.billing() == nodes
    assert trial.row(refresh=False)

    trial.cloud.restore_key()
    trial.cloud.rotate_key()
    trial.down()

"""A pod ends its own bill, with the key that RunPod scopes to it."""

import pytest

from sky_ext.provision import boot
from sky_ext.provision import runpod as provisioner
from tests.clouds.runpod.conftest import prepare
from tests.fakes.waiting import eventually

HALT = "env -i sh /root/.sky_ext/memory/halt"


@pytest.fixture
def pod(cloud):
    prepare().up()
    eventually(lambda: "sky-ext: ready" in cloud.pods[0].machine.console())
    return cloud.pods[0]


def test_a_pod_deletes_itself_with_its_own_key(cloud, pod):
    pod.machine.spawn(f"{HALT} down idle")

    eventually(lambda: cloud.holdings() == [])
    [call] = [call for call in cloud.calls if call.from_node]
    assert call.request.headers["Authorization"] == f"Bearer {pod.key}"


def test_a_refused_self_delete_fails_so_that_a_stop_can_follow(cloud, pod):
    cloud.pods_may_delete_themselves = False

    assert "403" in pod.machine.run(f"! {HALT} down idle 2>&1")
    pod.machine.spawn(f"{HALT} stop idle")

    eventually(lambda: pod.status == "EXITED")


def test_the_account_key_never_reaches_the_pod_and_logins_do_not_get_the_pods(cloud, pod):
    login_environment = pod.machine.run("cat /root/.sky_ext/memory/env")

    assert pod.id in login_environment
    assert pod.key not in login_environment
    assert cloud.key not in pod.machine.run("cat /root/.sky_ext/memory/halt*") + repr(pod.body)


def test_an_unclaimed_pod_stops_itself_and_its_console_says_why(cloud):
    prepare(guard=0).run()
    [pod] = cloud.pods

    eventually(lambda: pod.status == "EXITED")

    assert f"{boot.HALTED_MARK}unclaimed" in provisioner.read_console(pod.id, {})

"""One pod, from create to delete, on a real machine."""

import pytest

from sky_ext.errors import BadHost, InvalidRequest, LowBalance, OfferUnavailable, WaitTimeout
from sky_ext.provision import kit
from sky_ext.provision import runpod as provisioner
from sky_ext.provision.instances import InstanceState
from sky_ext.provision.runpod import api
from sky_ext.task.spec import Amount
from tests.clouds.runpod.conftest import prepare
from tests.fakes import faults, images
from tests.fakes.waiting import eventually


def booted(pod, times=1):
    eventually(lambda: pod.machine.console().count("sky-ext: ready") >= times)
    return pod.machine


def test_a_pod_boots_our_script_and_down_leaves_nothing(cloud):
    cloud.boot_delay = 0.3
    launch = prepare(ports=(8080, 22), disk_gb=30).up()
    [pod] = cloud.pods
    [node] = launch.info().instances

    machine = booted(pod)
    assert pod.name == f"{launch.name}-head"
    assert node.ssh == (machine.published[22],)
    assert node.ports == {8080: machine.published[8080]}
    assert node.hourly_cost == pytest.approx(launch.offer.node_cost)
    assert machine.run("df -BG --output=size /root/sky_workdir/").split()[1] == "30G"

    launch.down()
    assert cloud.holdings() == []
    launch.down()
    assert launch.query() == {}


def test_a_launch_and_a_down_take_few_calls(cloud):
    launch = prepare().up()
    launch.info()
    assert [call.kind for call in cloud.calls] == ["read", "read", "create", *["read"] * 4]

    cloud.calls.clear()
    launch.down()
    assert [call.kind for call in cloud.calls] == ["read", "delete", "read"]


def test_running_without_a_port_is_not_ready_and_the_timeout_gives_runpods_reason(idle_cloud):
    launch, seen = prepare(), []
    launch.run()

    with pytest.raises(WaitTimeout, match="RUNNING, no public SSH port yet, still fetching image"):
        launch.wait(timeout=0.2, progress=seen.append)

    assert seen[0][idle_cloud.pods[0].id].reason == "RUNNING, no public SSH port yet"
    assert launch.info().instances[0].ssh == ()


@pytest.mark.parametrize("status", ["ERROR", "EXITED"])
def test_a_dead_pod_ends_the_wait_early(idle_cloud, status):
    launch = prepare()
    launch.run()
    idle_cloud.pods[0].status = status
    idle_cloud.pods[0].system_log.append("error creating container: no space left")

    with pytest.raises(BadHost, match=f"{status}, error creating container: no space left"):
        launch.wait()


def test_a_listing_that_lags_behind_the_create_is_not_a_vanished_pod(cloud, monkeypatch):
    monkeypatch.setattr(kit.create, "LAG", 60)
    launch = prepare()
    launch.run()
    rule = cloud.inject(faults.status(200, {"pods": []}), on="GET /v2/pods")

    launch.wait()

    assert rule.hits == 1
    assert launch.info().instances[0].ssh


def test_a_state_never_seen_before_is_shown_as_it_is(idle_cloud):
    launch = prepare()
    launch.run()
    idle_cloud.pods[0].unknown_state = "MIGRATING"

    [status] = launch.query().values()

    assert (status.state, status.reason) == (InstanceState.UNKNOWN, "MIGRATING")


def test_a_missing_image_is_the_requests_fault(cloud):
    with pytest.raises(InvalidRequest, match="was not found on the registry"):
        prepare(docker_image=images.MISSING).run()


def test_host_filters_are_rounded_down_and_the_driver_is_asked_for(idle_cloud):
    prepare(count=2, cpus=Amount(15, True), memory_gb=Amount(89, True), min_cuda=(12, 4)).run()

    assert idle_cloud.pods[0].body["gpu"] == {
        "id": "NVIDIA L4",
        "count": 2,
        "minVcpuCountPerGpu": 7,
        "minRamPerGpu": 44,
        "minCudaVersion": "12.4",
    }


def test_an_image_name_stays_text(idle_cloud):
    image = 'a: "b"\n{{ c }} #d'
    prepare(docker_image=image).run()

    assert idle_cloud.pods[0].body["image"] == image


def test_a_cpu_pod_has_its_workdir_on_the_container_disk(cloud):
    launch = prepare(None, cpus=Amount(2), disk_gb=20).up()

    [pod] = cloud.pods
    assert pod.body["cpu"] == {"id": "cpu3c", "vcpuCount": 2}
    assert booted(pod).run("df -BG --output=size /root/sky_workdir/").split()[1] == "20G"
    assert launch.info().instances[0].hourly_cost == pytest.approx(launch.offer.node_cost)


def test_a_stop_keeps_the_workdir_and_host_key_and_start_finds_the_new_port(cloud):
    launch = prepare().up()
    [pod] = cloud.pods
    booted(pod).run("echo kept >/root/sky_workdir/a; echo lost >/root/b")
    host_key = pod.machine.run("cat /root/.sky_ext/host_key.pub")
    [before] = launch.info().instances

    launch.stop()
    launch.stop()
    assert not cloud.is_billing(pod)
    assert launch.query()[pod.id].hourly_cost == pytest.approx(100 * 0.20 / 730)
    assert launch.offer.stopped_price == pytest.approx(100 * 0.20 / 730)

    assert launch.run(create_missing=False).resumed_instance_ids == (pod.id,)
    launch.wait()
    [after] = launch.info().instances
    assert booted(pod, 2).run("cat /root/sky_workdir/a /root/b", check=False) == "kept\n"
    assert pod.machine.run("cat /root/.sky_ext/host_key.pub") == host_key
    assert before.ssh != after.ssh == (pod.machine.published[22],)
    assert after.started != before.started


def test_the_new_port_counts_as_a_restart_even_when_the_old_one_lingered(cloud):
    launch = prepare().up()
    [pod] = cloud.pods
    [first] = launch.info().instances
    cloud.port_delay = 600
    cloud.restart_node(pod)
    [stale] = launch.info().instances
    pod.ports = pod.machine.published
    [fresh] = launch.info().instances

    assert first.ssh == stale.ssh != fresh.ssh
    assert fresh.started not in (first.started, stale.started)


@pytest.mark.parametrize(
    ("trouble", "error", "words"),
    [
        ("host_full", OfferUnavailable, "not enough free GPUs(.|\n)*disk is kept(.|\n)*zero GPUs"),
        ("low_balance", LowBalance, "balance is too low"),
    ],
)
def test_a_refused_start_keeps_the_pod_and_explains(idle_cloud, trouble, error, words):
    launch = prepare()
    launch.run()
    launch.stop()
    setattr(idle_cloud, trouble, True)

    with pytest.raises(error, match=words):
        launch.run(create_missing=False)

    assert [pod.status for pod in idle_cloud.pods] == ["EXITED"]


def test_lost_replies_to_stop_and_start_do_no_harm(idle_cloud):
    launch = prepare()
    launch.run()
    idle_cloud.inject(faults.lost_reply(), on="stop")
    idle_cloud.inject(faults.lost_reply(), on="start")

    launch.stop()
    assert idle_cloud.pods[0].status == "EXITED"
    launch.run(create_missing=False)
    assert [pod.status for pod in idle_cloud.pods] == ["RUNNING"]


def test_a_locked_pod_is_not_reported_as_stopped(idle_cloud):
    launch = prepare()
    launch.run()
    idle_cloud.pods[0].locked = True

    with pytest.raises(BadHost, match=r"pod is locked\nIt may still be billing"):
        launch.stop()


def test_a_reused_name_does_not_adopt_another_launchs_pod(idle_cloud):
    first, second = prepare(), prepare()
    first.run()
    second.run()
    assert first.run().created_instance_ids == ()

    second.down()

    assert [pod.name for pod in idle_cloud.pods] == [f"{first.name}-head"]


def test_the_console_is_read_from_a_stream_that_stays_open(cloud, monkeypatch):
    monkeypatch.setattr(api, "LOG_SILENCE", 1)
    launch = prepare(docker_image=images.NO_PACKAGES).up()
    [pod] = cloud.pods
    eventually(lambda: "boot failed" in pod.machine.console())
    launch.stop()
    cloud.boot_delay = 1

    assert "boot failed: the image lacks python3" in provisioner.read_console(pod.id, {})

"""Network volumes."""

import pytest

from sky_ext.errors import InvalidRequest, TeardownIncomplete, Unsupported
from sky_ext.provision import runpod as provisioner
from tests.clouds.runpod.conftest import prepare, prepare_cluster
from tests.fakes import faults
from tests.fakes.waiting import eventually

SETTINGS = provisioner.Settings()


def create(name="data", size=100, zone="us-ks-2"):
    return provisioner.create_volume(name, size, zone, SETTINGS)


def test_a_volume_is_created_once_whatever_happens_to_the_reply(cloud):
    cloud.inject(faults.lost_reply(), on="POST /v2/network-volumes")

    volume = create()

    assert [volume] == [create()] == provisioner.list_volumes(SETTINGS)
    assert volume.zone == "US-KS-2"


@pytest.mark.parametrize(("size", "monthly"), [(100, 7), (2000, 120)])
def test_storage_beyond_a_terabyte_is_cheaper(cloud, size, monthly):
    assert create(size=size).hourly_cost * 730 == pytest.approx(monthly)


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"size": 9}, "from 10 to 4096 GB"),
        ({"size": 4097}, "from 10 to 4096 GB"),
        ({"zone": "se"}, "such as EU-SE-1, EU-SE-2"),
        ({"zone": "AP-JP-1"}, "does not support network volumes"),
    ],
)
def test_an_impossible_volume_is_refused_with_what_works(cloud, asked, words):
    with pytest.raises(InvalidRequest, match=words):
        create(**asked)

    assert cloud.holdings() == []


def test_members_share_the_volume_but_not_a_workdir_and_the_data_outlives_them(cloud):
    volume = create()
    launch = prepare_cluster(volumes={"/my data": volume}).up()
    head, worker = (pod.machine for pod in cloud.pods)
    eventually(lambda: all("sky-ext: ready" in each.console() for each in (head, worker)))

    head.run("echo shared >'/my data/a'; echo own >/root/sky_workdir/b")

    assert worker.run("cat '/my data/a'; ls /root/sky_workdir/") == "shared\n"
    assert cloud.pods[0].data_center == "US-KS-2"
    launch.down()
    assert (cloud.account.volumes[volume.id].disk.path / "a").read_text() == "shared\n"


@pytest.mark.parametrize(
    "path", ["/root/.cache/huggingface", "/root/sky_workdir/", "/root", "//data/../root/.ssh", "/"]
)
def test_a_volume_is_not_mounted_where_the_boot_script_would_erase_it(cloud, path):
    with pytest.raises(Unsupported, match="would overlap /root/"):
        prepare(volumes={path: create()})


def test_a_volume_is_deleted_only_when_no_pod_uses_it(idle_cloud):
    first, second = create(), create("more")
    launch = prepare(volumes={"/a": first, "/b": second})
    pod_id = launch.run().head_instance_id
    launch.stop()

    with pytest.raises(InvalidRequest, match=f"pod {pod_id}, EXITED"):
        provisioner.delete_volume(second.id, SETTINGS)
    launch.down()
    provisioner.delete_volume(second.id, SETTINGS)
    provisioner.delete_volume(second.id, SETTINGS)

    assert idle_cloud.holdings() == [f"volume {first.id}"]


def test_a_volume_that_stays_is_reported_with_its_cost(cloud):
    volume = create()
    cloud.inject(faults.status(500), on="DELETE /v2/network-volumes/{id}", times=None)

    with pytest.raises(TeardownIncomplete, match=r"\$0.010/h"):
        provisioner.delete_volume(volume.id, SETTINGS)

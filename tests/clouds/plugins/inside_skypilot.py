"""Run by test_bridge.py in SkyPilot's environment: `sky.provision` against the fakes."""

import dataclasses
import json
import pickle
import subprocess
from types import SimpleNamespace

import pytest
from sky import provision
from sky.provision import common
from sky.server import plugins
from sky.utils.status_lib import ClusterStatus

from sky_ext import errors
from sky_ext.provision import retry, runpod
from tests.fakes import faults, images
from tests.fakes.waiting import eventually

NAME = "train-1a2b3c4d"  # a cluster's name and a user's hash, as SkyPilot joins them
# What its stock templates and catalogs give.
REGIONS = {"runpod": "RO", "vast": "Nevada, US, NA"}
PROVIDERS = {"runpod": {"availability_zone": "EU-RO-1"}, "vast": {"secure_only": False}}
TYPES = {"runpod": "1x_L4_SECURE", "vast": "1x-L4-32-32768"}
both = pytest.mark.parametrize("sky", ["runpod", "vast"], indirect=True)
on_runpod = pytest.mark.parametrize("sky", ["runpod"], indirect=True)
on_vast = pytest.mark.parametrize("sky", ["vast"], indirect=True)


class Sky:
    """Calls as SkyPilot's backend makes them, keywords included."""

    def __init__(self, cloud, cli, monkeypatch):
        self.cloud, self.cli, self.name = cloud, cli, cloud.name
        self.region = REGIONS[self.name]
        self.provider = {"region": self.region, **PROVIDERS[self.name]}
        self.key = cli.home / "sky-key"
        self._run("ssh-keygen", "-qt", "ed25519", "-N", "", "-f", self.key)
        monkeypatch.setenv("SKYPILOT_SERVER_PLUGINS_CONFIG", str(cli.home / "plugins.yaml"))
        self.load()

    def load(self, **parameters):
        entry = {"class": "sky_ext.skypilot_bridge.Plugin", "parameters": parameters}
        (self.cli.home / "plugins.yaml").write_text(json.dumps({"plugins": [entry]}))
        plugins.load_plugins(plugins.ExtensionContext())

    def run(self, name=NAME, **node):
        usual = {
            "InstanceType": TYPES[self.name],
            "DiskSize": 40,
            "ImageId": "debian:12",
            "Preemptible": False,
            "PublicKey": self.key.with_suffix(".pub").read_text(),
        }
        auth = {"ssh_user": "root", "ssh_private_key": str(self.key)}
        given = common.ProvisionConfig(self.provider, auth, {}, usual | node, 1, {}, True, [8080])
        config = provision.bootstrap_instances(self.name, self.region, name, given)
        assert type(config) is common.ProvisionConfig
        return provision.run_instances(self.name, self.region, "train", name, config=config)

    def wait(self):
        provision.wait_instances(self.name, self.region, NAME, state=ClusterStatus.UP)

    def query(self):
        return provision.query_instances(
            self.name, "train", NAME, self.provider, retry_if_missing=False
        )

    def info(self):
        return provision.get_cluster_info(
            self.name, self.region, NAME, provider_config=self.provider
        )

    def down(self):
        provision.terminate_instances(self.name, NAME, self.provider)
        provision.cleanup_ports(self.name, NAME, [], self.provider)

    def ssh(self, command):
        head = self.info().get_head_instance()
        options = ["IdentitiesOnly=yes", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null"]
        words = ["ssh", "-F", "/dev/null", "-i", self.key, *(f"-o{each}" for each in options)]
        words += ["-p", str(head.ssh_port), f"root@{head.external_ip}", command]
        return eventually(lambda: self._run(*words))

    def _run(self, *words):
        environment = self.cli.environment()
        return subprocess.run(words, env=environment, capture_output=True, text=True).stdout


@pytest.fixture
def sky(request, start_fake, cli, cloud_env, monkeypatch):
    cloud = start_fake(request.param)
    cli.env["SKYPILOT_DISABLE_USAGE_COLLECTION"] = "1"
    cloud_env()
    with monkeypatch.context() as patch:
        patch.setattr(retry, "ATTEMPTS", 1)
        yield Sky(cloud, cli, patch)


def label(node):
    return getattr(node, "label", None) or node.body["name"]


@both
def test_a_cluster_is_launched_reached_and_deleted_in_skypilots_own_types(sky):
    record = sky.run()
    sky.wait()

    (node,) = sky.cloud.nodes
    assert type(record) is common.ProvisionRecord
    assert record.head_instance_id == node.id and record.is_instance_just_booted(node.id)
    assert label(node) == f"{NAME}-head"  # how SkyPilot's autostop finds it
    assert sky.query() == {node.id: (ClusterStatus.UP, None)}
    info = sky.info()
    assert type(info) is common.ClusterInfo
    assert type(info.get_head_instance()) is common.InstanceInfo
    assert b"sky_ext" not in pickle.dumps([info, record])  # its client has no sky-ext
    assert dataclasses.asdict(info)["head_instance_id"] == node.id
    assert "L4" in sky.ssh("nvidia-smi --query-gpu=name --format=csv,noheader")
    assert node.machine.disk_gb == 40
    assert "halting" not in node.machine.console()  # no boot guard, since nothing would claim it
    outside = provision.query_ports(sky.name, NAME, ["8080"], provider_config=sky.provider)
    host, port = node.machine.published[8080]
    assert outside == {8080: [common.SocketEndpoint(port, host)]}
    assert sky.run().created_instance_ids == [] and sky.cloud.nodes == [node]
    assert sky.cli.status(refresh=True) == {}  # SkyPilot's machines are no orphans of ours

    sky.down()

    assert sky.cloud.holdings() == [] and sky.query() == {}
    assert sky.info().num_instances == 0
    assert not any("graphql" in call.name for call in sky.cloud.calls)


@both
def test_down_spares_a_cluster_whose_name_begins_the_same(sky):
    sky.run()
    other = sky.run(f"{NAME}-1a2b3c4d")

    sky.down()

    assert [node.id for node in sky.cloud.nodes] == [other.head_instance_id]


@both
def test_a_wait_ends_at_its_deadline(sky):
    sky.load(provision_timeout=1)
    sky.cloud.spoil_next(never_starts=True)
    record = sky.run()

    with pytest.raises(errors.WaitTimeout, match=record.head_instance_id):
        sky.wait()

    sky.down()
    assert sky.cloud.holdings() == []


@both
def test_an_outage_never_reads_as_gone(sky):
    sky.run()
    sky.cloud.inject(faults.status(503), times=None)

    for call in (sky.query, sky.down):
        with pytest.raises(errors.CloudUnreachable):
            call()


@on_runpod
def test_advice_names_the_command_that_sees_the_machine(sky):
    sky.run()
    sky.wait()
    sky.cloud.stop_node(sky.cloud.nodes[0])
    sky.cloud.host_full = True

    with pytest.raises(errors.OfferUnavailable, match="`sky down`") as refusal:
        sky.run()

    assert "sky-ext" not in str(refusal.value)


@on_runpod
def test_skypilots_bare_h100_stays_the_pcie_card(sky):
    from sky_ext.skypilot_bridge.translation import TRANSLATORS

    node = {"InstanceType": "2x_H100_SECURE", "DiskSize": 9, "ImageId": "x", "Preemptible": False}
    config = SimpleNamespace(
        node_config=node, provider_config={}, count=1, ports_to_open_on_launch=None
    )

    assert (
        TRANSLATORS["runpod"].rental_request("RO", config).request.instance_type
        == "2x_H100-PCIe_SECURE"
    )


@on_runpod
def test_a_network_volume_is_mounted_and_outlasts_the_cluster(sky):
    volume = runpod.create_volume("data", 20, "EU-RO-1", runpod.Settings())
    mount = {"VolumeIdOnCloud": volume.id, "VolumeNameOnCloud": "data", "MountPath": "/data"}
    sky.run(VolumeMounts=[mount])
    sky.wait()

    assert sky.ssh("touch /data/mine; ls -A /data") == "mine\n"
    sky.down()
    assert sky.cloud.holdings() == [f"volume {volume.id}"]


@on_runpod
def test_a_community_pod_is_created_with_the_sdk_that_skypilot_brings(sky):
    sky.region = "US"

    record = sky.run(InstanceType="1x_RTX4090_COMMUNITY")

    assert [pod.id for pod in sky.cloud.nodes] == [record.head_instance_id]
    assert any("graphql" in call.name for call in sky.cloud.calls)


@on_runpod
def test_all_of_a_regions_zones_mean_the_one_with_stock(sky):
    sky.region, sky.provider["availability_zone"] = "US", "US-CA-1,US-KS-2"

    sky.run()

    assert [pod.data_center for pod in sky.cloud.nodes] == ["US-KS-2"]


@on_runpod
def test_a_private_images_login_goes_with_the_cluster(sky):
    username, password = images.LOGIN
    login = {"server": "docker.io", "username": username, "password": password}
    sky.provider["docker_login_config"] = login
    sky.run(ImageId=images.PRIVATE)
    sky.wait()

    assert sky.ssh("cat /etc/private-image") == "private\n"
    assert "ran" in sky.ssh("bash -ic 'sudo echo ran'")  # SkyPilot's set-up calls sudo
    sky.down()
    assert sky.cloud.holdings() == []


@on_vast
def test_a_stopped_cluster_is_resumed_and_not_replaced(sky):
    head = sky.run().head_instance_id
    sky.wait()

    provision.stop_instances(sky.name, NAME, sky.provider)
    assert sky.query()[head][0] is ClusterStatus.STOPPED
    record = sky.run()
    sky.wait()

    assert (record.resumed_instance_ids, record.created_instance_ids) == ([head], [])
    assert sky.query() == {head: (ClusterStatus.UP, None)}


@on_vast
def test_offers_are_checked_and_a_taken_one_is_passed_over(sky):
    market = sky.cloud.market
    market.ignored_filters |= {"reliability2", "geolocation"}
    market.add(dph_base=0.01, reliability2=0.5, geolocation=", US")
    market.add(dph_base=0.02, geolocation="Bavaria, DE")
    taken = market.add(dph_base=0.03, geolocation=", US")
    good = market.add(dph_base=0.04, geolocation=", US")
    sky.cloud.inject(faults.before(lambda: setattr(taken, "taken", True)), on="create")

    sky.run()

    assert [node.listing for node in sky.cloud.nodes] == [good]


@on_vast
def test_a_setting_that_the_bridge_cannot_apply_rents_nothing(sky):
    sky.provider["create_instance_kwargs"] = {"template_hash": "abc"}

    with pytest.raises(errors.Unsupported, match="create_instance_kwargs"):
        sky.run()

    assert sky.cloud.holdings() == []


@on_vast
@pytest.mark.parametrize(
    "wrong", [{"clouds": ["azure"]}, {"provision_timeout": "soon"}, {"vast": {"colour": 1}}]
)
def test_a_wrong_parameter_is_named_at_start_up(sky, wrong):
    with pytest.raises(errors.UsageError, match=next(iter(wrong))):
        sky.load(**wrong)
